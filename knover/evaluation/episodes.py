"""Self-chats: reading them back, and how varied they are."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from knover.common.errors import UserError
from knover.common.reading import TextFile
from knover.data.words import unigram_f1, words
from knover.evaluation.text_metrics import diversity

_NEARLY_THE_SAME = 0.9


def read_episodes(path: Path) -> list[list[str]]:
    try:
        return parse_episodes(line for _, line in TextFile(path))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not what self-chat writes. Make it again, or move it away.") from None


def parse_episodes(lines: Iterable[str]) -> list[list[str]]:
    """Each episode's turns, from a JSON array of lists or from JSON Lines of messages."""
    kept = [line for line in lines if line.strip()]
    if kept and kept[0].startswith("["):
        return [list(map(str, episode)) for episode in json.loads("\n".join(kept))]
    chats = (json.loads(line)["messages"] for line in kept)
    return [[str(turn["content"]) for turn in chat if turn["role"] != "system"] for chat in chats]


def episode_figures(episodes: Sequence[Sequence[str]], replies: int) -> dict[str, float]:
    """Diversity of each episode's last `replies` turns. A reply loops if it nearly repeats an earlier turn."""
    loops = []
    for turns in episodes:
        bags = [Counter(words(turn)) for turn in turns]
        loops.append(
            [
                any(bag == bags[index] or unigram_f1(bag, bags[index]) >= _NEARLY_THE_SAME for bag in bags[:index])
                for index in range(len(turns) - replies, len(turns))
            ]
        )
    written = [turn for turns in episodes for turn in turns[-replies:]]
    return {name: statistic.value for name, statistic in diversity(written).items()} | {
        "looping_replies": sum(map(sum, loops)) / len(written),
        "looping_episodes": sum(map(any, loops)) / len(episodes),
        "duplicate_episodes": 1 - len(set(map(tuple, episodes))) / len(episodes),
    }
