"""What the rest of the program needs from a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from knover.common.registry import TOKENIZERS
from knover.config.data_options import TokenizerOptions
from knover.data.message import ASSISTANT, Message

NO_ID = -1
LONG_TEXT = 8192
"""So many characters take milliseconds to tokenize. The server gives longer texts to another thread."""

_CHINESE = (
    "[\u3000-\u303f\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_SPACE_BY_CHINESE = re.compile(f"(?<={_CHINESE}) | (?={_CHINESE})")


class TokenizerFile(NamedTuple):
    name: str
    content: bytes


class Tokenizer(ABC):
    record_style: str
    """How its model expects a dialogue: `knover`, `chat` or `pair`. See data/builders."""
    vocabulary: Mapping[str, int]
    tokens: Mapping[int, str]
    """The token of each id. Some ids may have none."""
    bos_id: int = NO_ID
    eos_id: int
    """The token that ends a turn."""
    unk_id: int = NO_ID
    mask_id: int | None = None
    first_added_id: int | None = None
    """If this job adds tokens: they have the ids from here on."""
    template_date: str = ""
    """The date that its chat template prints, if it prints one."""
    files: Mapping[str, TokenizerFile]
    """The files that a checkpoint saves for it. Where a key names an option, loading sets that to the file's path."""
    option_defaults: Mapping[str, Any] = MappingProxyType({})
    """Option values that its files imply, such as do_normalization=false."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of a text. A control token that the text spells out is encoded as ordinary text."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    def spell(self, ids: Iterable[int]) -> str:
        """The text with its control tokens, as the model sees it."""
        return self.decode(ids)

    @abstractmethod
    def bytes_of(self, token_id: int) -> bytes:
        """A token's text in UTF-8, with any space that it starts with. Empty for an id that has no token."""

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The tokens that mark something, and are not text."""
        marks = self.bos_id, self.eos_id, self.unk_id, self.mask_id
        return frozenset(mark for mark in marks if mark is not None and mark in self.tokens)

    @cached_property
    def size(self) -> int:
        """How many rows the token table needs."""
        return max(self.tokens) + 1

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text that is encoded on its own."""
        return [self.bos_id], [self.eos_id]

    @cached_property
    def endings(self) -> list[tuple[int, ...]]:
        """The runs of tokens that end a generated reply."""
        return [(self.eos_id,)]

    def without_ending(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        for ending in self.endings:
            if ids[-len(ending) :] == ending:
                return ids[: -len(ending)]
        return ids

    def ids_of_turn(self, turn: Message) -> list[int]:
        return self.encode(turn.content)

    def turn_of(self, ids: Iterable[int], role: int | None) -> Message:
        return Message(ASSISTANT, self.decode(ids), role)

    def text_of(self, turn: Message) -> str:
        return turn.content

    def pieces_of(self, ids: Iterable[int]) -> list[str]:
        return [self.tokens.get(token_id) or self.tokens.get(self.unk_id, "") for token_id in ids]


def without_chinese_spaces(text: str) -> str:
    return _SPACE_BY_CHINESE.sub("", text)


def load_tokenizer(options: TokenizerOptions) -> Tokenizer:
    tokenizer: Tokenizer = TOKENIZERS.load(options.tokenizer)(options)
    return tokenizer
