"""Text as words, for comparing replies. Case, spacing and punctuation do not count."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from knover.common.steps import Steps, run_to_end

T = TypeVar("T")

_TEXTS_PER_STEP, _COMPARISONS_PER_TOKEN_OF_WORK = 8, 64

# Thai, kana and Chinese characters: scripts that do not put spaces between words.
_UNSPACED = ((0x0E00, 0x0E7F), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2FA1F))


def is_unspaced(character: str) -> bool:
    return any(first <= ord(character) <= last for first, last in _UNSPACED)


class _Spacing(dict[int, str]):
    """A table for str.translate that fills itself."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if unicodedata.category(character)[0] not in "LMN":
            character = " "
        self[code] = f" {character} " if is_unspaced(character) else character
        return self[code]


_SPACING = _Spacing()


def words(text: str) -> list[str]:
    """Runs of letters and digits in lower case. In a script without spaces, each character is a word."""
    return unicodedata.normalize("NFC", text).lower().translate(_SPACING).split()


def letters(text: str) -> str:
    return "".join(words(text))


def ngrams(items: Sequence[T], size: int) -> list[tuple[T, ...]]:
    return [tuple(items[start : start + size]) for start in range(len(items) - size + 1)]


def unigram_f1(first: Counter[str], second: Counter[str]) -> float:
    shared = (first & second).total()
    return 2 * shared / (first.total() + second.total()) if shared else 0.0


def consensus(texts: Sequence[str]) -> list[float]:
    """Each text's mean F1 with the others. The highest has the minimum Bayes risk."""
    return run_to_end(consensus_in_steps(texts))


def consensus_in_steps(texts: Sequence[str]) -> Steps[list[float]]:
    copies = Counter(texts)
    bags = {text: Counter(words(text)) for text in copies}
    sums = {}
    for count, (text, bag) in enumerate(bags.items(), 1):
        sums[text] = sum((copies[other] - (other == text)) * unigram_f1(bag, bags[other]) for other in bags)
        if count % _TEXTS_PER_STEP == 0:
            yield _TEXTS_PER_STEP * len(bags) / _COMPARISONS_PER_TOKEN_OF_WORK
    return [sums[text] / max(len(texts) - 1, 1) for text in texts]
