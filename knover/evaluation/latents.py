"""What Plato's latent values do, as seen in the saved candidates."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from knover.data.words import words
from knover.evaluation.rows import Row

_TYPICAL_REPLIES = 3


class LatentValue(NamedTuple):
    latent_id: int
    share_of_wins: float
    length: float
    """The mean number of words."""
    typical_replies: list[str]
    """Its commonest replies, the commonest first."""


def reply_by_value(row: Row) -> dict[int, str]:
    """Each latent value's best candidate."""
    return {item["latent_id"]: item["response"] for item in reversed(row.candidates) if "latent_id" in item}


def has_latent_values(row: Row) -> bool:
    return len(reply_by_value(row)) > 1


def different_replies(row: Row) -> int:
    return len(set(reply_by_value(row).values()))


def latent_values(rows: Sequence[Row]) -> list[LatentValue]:
    rows = list(filter(has_latent_values, rows))
    wins = Counter(row.candidates[0]["latent_id"] for row in rows)
    replies = defaultdict(list)
    for row in rows:
        for latent_id, text in reply_by_value(row).items():
            replies[latent_id].append(text)
    return [
        LatentValue(
            latent_id,
            wins[latent_id] / len(rows),
            sum(len(words(text)) for text in texts) / len(texts),
            [text for text, _ in Counter(texts).most_common(_TYPICAL_REPLIES)],
        )
        for latent_id, texts in sorted(replies.items())
    ]
