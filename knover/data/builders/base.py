"""What every record builder provides."""

import dataclasses
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from knover.common.plurals import counted_sentence
from knover.config.data_options import RecordOptions
from knover.data.conversation import THOUGHT_IN_TEXT
from knover.data.dialogue import Dialogue
from knover.data.message import SYSTEM
from knover.data.record import CONTEXT_TYPE, Record
from knover.data.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

_HIGH_UNKNOWN_RATE = 0.05
_HIGH_CUT_RATE = 0.2
_HIGH_RATE_OF_LOST_TURNS = 0.9  # a long dialogue loses them as a matter of course

OLD_TURNS_LOST = "lost their oldest turns (max_src_len)"
LAST_TURN_CUT = "had the last turn cut from the left (max_src_len)"
KNOWLEDGE_CUT = "had their knowledge cut (max_knowledge_len)"
REPLY_CUT = "had their reply cut (max_tgt_len)"
SYSTEM_TEXT_MOVED = "had system text put into a user's turn, as the chat template has no other place for it"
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


def _with_count(count: int, cut: str) -> str:
    return f"1 {cut.replace(' their ', ' its ')}" if count == 1 else f"{count:,} {cut}"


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
        """Put the system text and the knowledge where this model can see them.

        Without a knowledge budget they lead the context, where they are the first turns to be dropped, unless `stays`.
        """
        dialogue = self.with_system_text_first(dialogue, stays)
        items = dialogue.background()
        if not items:
            return dialogue
        if self.options.max_knowledge_len:
            return dataclasses.replace(dialogue, knowledge=items, system="")
        if not stays and len(dialogue.context) > self.most_turns:
            return dataclasses.replace(dialogue, knowledge=None, system="")
        return dataclasses.replace(
            dialogue,
            context=(*items, *dialogue.context),
            knowledge=None,
            system="",
            pinned=len(items) if stays else 0,
            taught=dialogue.taught and frozenset(index + len(items) for index in dialogue.taught),
        )

    @property
    def most_turns(self) -> int:
        """No more context turns than this can fit, since each takes a token. Older ones need not be looked at."""
        return self.options.max_src_len + self.options.max_knowledge_len

    def with_system_text_first(self, dialogue: Dialogue, stays: bool) -> Dialogue:
        """Move later system messages into the opening system text, for a model that has no place for them."""
        recent = dialogue.context if stays else dialogue.context[-self.most_turns :]
        later = [message.content for message in recent if message.role == SYSTEM]
        if not later:
            return dialogue
        context = tuple(message for message in recent if message.role != SYSTEM)
        system = "\n".join(filter(None, (dialogue.system, *later)))
        return dataclasses.replace(dialogue, context=context, system=system, taught=None)

    @property
    def abilities(self) -> frozenset[str]:
        """Which of the things that are named in conversation.py the model can take."""
        return frozenset({THOUGHT_IN_TEXT})

    def teachable_replies(self, dialogue: Dialogue) -> Iterable[int]:
        """The indices of the context turns that this row can teach beside its reply. May raise RowError."""
        context = dialogue.context
        kept = len(self.build(self.placed(dialogue, stays=False)).context_turns(self.tokenizer.eos_id))
        first_kept = max(len(context) - kept, 0)
        return range(first_kept + 1, len(context))  # the first has lost the turn that it answers

    def excluding_unlearnt(self, record: Record, dialogue: Dialogue) -> Record:
        """For train_on_inputs: note in the record where the context has replies that must not be learnt."""
        places = [place for place in range(1, record.reply_start) if record.type_ids[place] == CONTEXT_TYPE]
        ends = [place + 1 for place in places if record.token_ids[place] == self.tokenizer.eos_id]
        turn_spans = [range(start, end) for start, end in pairwise([*places[:1], *ends])]
        unlearnt = tuple(
            span
            for index, span in enumerate(turn_spans, len(dialogue.context) - len(turn_spans))
            if index >= 0 and not dialogue.context[index].is_learnt and index not in (dialogue.taught or ())
        )
        return dataclasses.replace(record, unlearnt=unlearnt) if unlearnt else record

    def count(self, record: Record) -> None:
        self._counts["records"] += 1
        self._counts["tokens"] += len(record)
        self._counts["unknown"] += record.token_ids.count(self.tokenizer.unk_id)

    @property
    def counts(self) -> tuple[Counter[str], Counter[str]]:
        """All that has been counted, for another builder's `add_counts`."""
        return self.tally.copy(), self._counts.copy()

    def add_counts(self, counts: tuple[Counter[str], Counter[str]]) -> None:
        self.tally.update(counts[0])
        self._counts.update(counts[1])

    def clear_counts(self) -> None:
        self.tally.clear()
        self._counts.clear()

    def report(self, subject: str, noun: str) -> None:
        """Log what the counted records lost, and warn where that is much."""
        self.inform(subject, noun)
        self.warn(subject, noun, set())

    def inform(self, subject: str, noun: str) -> None:
        if records := self._counts["records"]:
            read = counted_sentence(records, noun)
            cuts = "; ".join(_with_count(count, what) for what, count in self.tally.most_common()) or "none were cut"
            logger.info(f"{subject}: read {read}, {self._unknown_rate():.2%} unknown tokens; {cuts}.")

    def warn(self, subject: str, noun: str, already_said: set[str]) -> None:
        """Warn of the losses that are common, and add them to `already_said`."""
        records = self._counts["records"]
        warnings = {}
        if records and self._unknown_rate() > _HIGH_UNKNOWN_RATE:
            warnings["unknown tokens"] = (
                f"{self._unknown_rate():.0%} of the tokens are unknown, so the tokenizer does not suit this text. "
                "For a new model, make one with python -m knover.tools.build_tokenizer."
            )
        for what, count in self.tally.items():
            limit = _HIGH_RATE_OF_LOST_TURNS if what == OLD_TURNS_LOST else _HIGH_CUT_RATE
            if records and "(max_" in what and count / records > limit:
                warnings[what] = f"{count / records:.0%} of the {noun} {what}. Consider a larger budget."
        for what, warning in warnings.items():
            if what not in already_said:
                already_said.add(what)
                logger.warning(f"{subject}: {warning}")

    def _unknown_rate(self) -> float:
        return self._counts["unknown"] / self._counts["tokens"]
