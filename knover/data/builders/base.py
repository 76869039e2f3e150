"""What every record builder provides."""

from abc import ABC, abstractmethod
from collections import Counter

from knover.config.data_options import RecordOptions
from knover.data.dialogue import Dialogue
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer

OLD_TURNS_LOST = "lost their oldest turns (max_src_len)"
LAST_TURN_CUT = "had the last turn cut from the left (max_src_len)"
KNOWLEDGE_CUT = "had their knowledge cut (max_knowledge_len)"
REPLY_CUT = "had their reply cut (max_tgt_len)"

# Neighbouring rows of a corpus repeat each other's turns.
REMEMBERED_TURNS = 4096


class RecordBuilder(ABC):
    """Makes records, and counts in `tally` whatever it had to cut."""

    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.tally: Counter[str] = Counter()

    @abstractmethod
    def build(self, dialogue: Dialogue) -> Record: ...

    def describe_cuts(self) -> str:
        return "; ".join(f"{count:,} {what}" for what, count in self.tally.most_common()) or "none were cut"
