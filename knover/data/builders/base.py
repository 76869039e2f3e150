"""What every record builder provides."""

import dataclasses
import logging
from abc import ABC, abstractmethod
from collections import Counter

from knover.config.data_options import RecordOptions
from knover.data.dialogue import Dialogue, RowError
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

_HIGH_UNKNOWN_RATE = 0.05
_HIGH_CUT_RATE = 0.2
_HIGH_RATE_OF_LOST_TURNS = 0.9  # a long dialogue loses them as a matter of course

OLD_TURNS_LOST = "lost their oldest turns (max_src_len)"
LAST_TURN_CUT = "had the last turn cut from the left (max_src_len)"
KNOWLEDGE_CUT = "had their knowledge cut (max_knowledge_len)"
REPLY_CUT = "had their reply cut (max_tgt_len)"
_OF_ONE_INPUT = {
    OLD_TURNS_LOST: "The oldest turns do not fit max_src_len, so the model does not see them.",
    LAST_TURN_CUT: "The last turn is longer than max_src_len, so the model saw only its end.",
    KNOWLEDGE_CUT: "The persona, system turn or knowledge is longer than max_knowledge_len, and is cut.",
    REPLY_CUT: "The reply is longer than max_tgt_len, and is cut.",
}

# Neighbouring rows of a corpus repeat each other's turns.
REMEMBERED_TURNS = 4096


def explain_cut(cut: str) -> str:
    """A key of a builder's tally, as a sentence about one input."""
    return _OF_ONE_INPUT.get(cut, f"The input {cut}.")


class RecordBuilder(ABC):
    """Makes records, and counts in `tally` whatever it had to cut."""

    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.tally: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()

    @abstractmethod
    def build(self, dialogue: Dialogue) -> Record: ...

    @abstractmethod
    def forget(self) -> None:
        """Free the turns that are remembered. Those of a long-lived process may be of any size."""

    def placed(self, dialogue: Dialogue, stays: bool) -> Dialogue:
        """A system turn and a persona, where this model can see them. `stays`: however long the dialogue is."""
        items = dialogue.background()
        if self.options.max_knowledge_len or not items:
            return Dialogue(dialogue.context, dialogue.reply, items or None)
        return Dialogue(items + dialogue.context, dialogue.reply, pinned=len(items) * stays)

    def turns_kept(self, dialogue: Dialogue) -> int:
        try:
            return len(self.build(dataclasses.replace(dialogue, reply=None)).context_turns(self.tokenizer.eos_id))
        except RowError:  # it is reported when the row itself is built
            return len(dialogue.context)

    def count(self, record: Record) -> None:
        self._counts["records"] += 1
        self._counts["tokens"] += len(record)
        self._counts["unknown"] += record.token_ids.count(self.tokenizer.unk_id)

    def clear_counts(self) -> None:
        self.tally.clear()
        self._counts.clear()

    def report(self, subject: str, noun: str) -> None:
        """Log what the counted records lost, and warn where that is much."""
        records = self._counts["records"]
        if not records:
            return
        unknown_rate = self._counts["unknown"] / self._counts["tokens"]
        cuts = "; ".join(f"{count:,} {what}" for what, count in self.tally.most_common()) or "none were cut"
        logger.info(f"{subject}: read {records:,} {noun}, {unknown_rate:.2%} unknown tokens; {cuts}.")
        if unknown_rate > _HIGH_UNKNOWN_RATE:
            logger.warning(
                f"{subject}: {unknown_rate:.0%} of the tokens are unknown, so the tokenizer does not suit this text. "
                "For a new model, make one with python -m knover.tools.build_tokenizer."
            )
        for what, count in self.tally.items():
            if "(max_" in what and count / records > (
                _HIGH_RATE_OF_LOST_TURNS if what == OLD_TURNS_LOST else _HIGH_CUT_RATE
            ):
                logger.warning(f"{subject}: {count / records:.0%} of the {noun} {what}. Consider a larger budget.")
