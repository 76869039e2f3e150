"""The win rate in the blind comparisons of a feedback file."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from knover.common.errors import UserError, counted
from knover.data.data_file import DataFile
from knover.data.dialogue import RowError
from knover.data.feedback import is_feedback
from knover.data.feedback.entries import Vote
from knover.data.feedback.reading import FeedbackIndex, Records
from knover.data.records import read_records
from knover.data.remarks import Remarks
from knover.evaluation.statistics import Bootstrap, Estimate, mean
from knover.evaluation.tables import Table
from knover.evaluation.win_rate import win_rate_table

logger = logging.getLogger(__name__)

_Z_OF_95_PERCENT = 1.959964


def vote_tables(path: Path) -> list[Table]:
    """One for each pair of models. Votes from a server that had the two the other way round count too."""
    votes_by_pair: dict[frozenset[str], list[Vote]] = defaultdict(list)
    for vote in _read_votes(path):
        votes_by_pair[frozenset(_models(vote))].append(vote)
    if not votes_by_pair:
        raise UserError(
            f"feedback_file: {path} has no votes. Serve with partner_init_params, and turn on Compare in the page."
        )
    return [_table(votes) for votes in votes_by_pair.values()]


def _read_votes(path: Path) -> Iterator[Vote]:
    file, remarks = DataFile(path), Remarks()

    def records() -> Records:
        return read_records(file, is_feedback, remarks) if path.stat().st_size else iter(())

    for line, entry in FeedbackIndex(path, records()).standing(records(), remarks):
        if isinstance(entry, RowError):
            raise UserError(f"{path}, {file.place(line)}: {entry}")
        if isinstance(entry, Vote):
            yield entry
    for sentence in remarks.sentences(warnings=True).values():
        logger.warning(f"{path}: {sentence}.")


def _models(vote: Vote) -> tuple[str, str]:
    """The server's own model, and its partner."""
    own, partner = (vote.b, vote.a) if vote.partner == "a" else (vote.a, vote.b)
    return str(own.model), str(partner.model)


def _is_a_tie(vote: Vote) -> bool:
    return vote.choice not in ("a", "b") or vote.a.content == vote.b.content


def _table(votes: Sequence[Vote]) -> Table:
    first, second = _models(votes[0])
    points = []
    for vote in votes:
        if _is_a_tie(vote):
            points.append(0.5)
        else:
            partner_won, partner_is_second = vote.choice == vote.partner, _models(vote)[1] == second
            points.append(float(partner_won == partner_is_second))
    numbers: dict[str, int] = {}
    conversations = [numbers.setdefault(vote.conversation_id, len(numbers)) for vote in votes]
    win_rate = _widened(Bootstrap(conversations).estimate(mean(points)), len(points))

    decided = [vote.choice for vote in votes if not _is_a_tie(vote)]
    both_bad = sum(vote.choice == "both_bad" for vote in votes)
    caption = f"{counted(len(votes), 'blind vote')} in {counted(len(numbers), 'conversation')}."
    caption += " A tie counts as half a win."
    if both_bad:
        caption += f" Both replies were bad in {both_bad:,} of the ties."
    if decided:
        caption += f" The reply that was shown first won {decided.count('a'):,} of the other {len(decided):,}."
    if len(numbers) < 2:
        caption += " An interval needs votes from at least two conversations."
    name = "the partner" if first == second else second
    return win_rate_table(f"Do people prefer {name} to {first}?", caption, name, points, win_rate)


def _widened(estimate: Estimate, count: int) -> Estimate:
    """At least as wide as Wilson's interval. Resampling a few votes that all agree would find no doubt at all."""
    if math.isnan(estimate.low):
        return estimate
    share, prior = estimate.value, _Z_OF_95_PERCENT**2 / count
    centre = (share + prior / 2) / (1 + prior)
    radius = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return Estimate(share, min(estimate.low, max(centre - radius, 0)), max(estimate.high, min(centre + radius, 1)))
