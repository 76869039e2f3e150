"""What the rest of the program needs from a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from knover.common.registry import TOKENIZERS
from knover.config.data_options import TokenizerOptions

_CHINESE = (
    "[\u3000-\u303f\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_SPACE_BY_CHINESE = re.compile(f"(?<={_CHINESE}) | (?={_CHINESE})")


class TokenizerFile(NamedTuple):
    name: str
    content: bytes


class Tokenizer(ABC):
    size: int
    """One more than the highest id."""
    tokens: Mapping[int, str]
    """Every id that stands for something."""
    bos_id: int
    eos_id: int
    unk_id: int
    mask_id: int | None
    files: Mapping[str, TokenizerFile]
    """What a checkpoint must hold, by the option that names each file."""

    @abstractmethod
    def pieces(self, text: str) -> list[str]: ...

    @abstractmethod
    def ids_of(self, pieces: Iterable[str]) -> list[int]: ...

    @abstractmethod
    def words_of(self, pieces: Iterable[str]) -> list[str]: ...

    def pieces_of(self, ids: Iterable[int]) -> list[str]:
        return [self.tokens.get(token_id, self.tokens[self.unk_id]) for token_id in ids]

    def encode(self, text: str) -> list[int]:
        return self.ids_of(self.pieces(text))

    def decode(self, ids: Iterable[int]) -> str:
        return join_words(self.words_of(self.pieces_of(ids)))


def join_words(words: Sequence[str], is_cn: bool = False) -> str:
    text = " ".join(words)
    return _SPACE_BY_CHINESE.sub("", text) if is_cn else text


def load_tokenizer(options: TokenizerOptions) -> Tokenizer:
    tokenizer: Tokenizer = TOKENIZERS.load(options.tokenizer)(options)
    return tokenizer
