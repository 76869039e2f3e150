"""Text as the terms that a lexical search compares."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
"""Thai, kana and Chinese characters, as the inside of a character class. These scripts have no spaces between words."""

_RUN = re.compile(rf"(?P<unspaced>[{UNSPACED}]+)|[^\W{UNSPACED}]+")
_ACCENT = re.compile("[\u0300-\u036f]")
_APOSTROPHE_S = re.compile(r"['’](?=s\b)")
_CHINESE_FUNCTION_WORDS = "的了吗呢吧啊呀么是在有我你他她它们这那请和与就都也很个什怎"
_GRAM_SIZE = 4
_LEAST_SHARE_OF_STOP_WORDS = 0.1  # English prose has 0.3 to 0.5, and other languages a few by chance
_MOST_SHARE_OF_OTHER_LETTERS = 0.1


def normalize(text: str) -> str:
    """In lower case, without accents, and with full-width letters and ligatures as plain ones."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text))).casefold()


def terms_of(text: str) -> list[str]:
    """Word stems, without English stop words. In a script without spaces: the characters, and each pair of them."""
    terms: list[str] = []
    for run in _RUN.finditer(normalize(text)):
        characters = run[0]
        if run["unspaced"]:
            terms += [character for character in characters if character not in _CHINESE_FUNCTION_WORDS]
            terms += _grams(characters, 2)
        else:
            terms += _terms_of_word(characters)
    return terms


@lru_cache(1 << 18)
def _terms_of_word(word: str) -> tuple[str, ...]:
    """A name such as max_src_len is a term, and so is each of its parts."""
    parts = [part for part in word.split("_") if part]
    stems = [_stemmer().stemWord(part) for part in parts if part not in _stop_words()]
    return (word, *stems) if len(parts) > 1 else tuple(stems)


def name_grams(text: str) -> set[str]:
    """Short runs of characters. A name keeps most of them when it is misspelt, shortened or written as two words."""
    grams: set[str] = set()
    words = []
    for run in _RUN.finditer(_APOSTROPHE_S.sub("", normalize(text)).replace("_", " ")):
        if run["unspaced"]:
            grams.update(_grams(run[0], 2))
        elif run[0] not in ("the", "a", "an", "and"):
            words.append(run[0])
    for word in words:
        grams.update(_grams(f" {word} ", _GRAM_SIZE) or [f" {word} "])
    grams.update(_grams("".join(words), _GRAM_SIZE))
    return grams


def _grams(text: str, size: int) -> list[str]:
    return [text[start : start + size] for start in range(len(text) - size + 1)]


def is_english(texts: Sequence[str]) -> bool:
    text = " ".join(texts).lower()
    letters = [character for character in text if character.isalpha()]
    if sum(not letter.isascii() for letter in letters) > _MOST_SHARE_OF_OTHER_LETTERS * len(letters):
        return False
    words = re.findall(r"[^\W\d_]{2,}", text)
    return sum(word in _stop_words() for word in words) >= _LEAST_SHARE_OF_STOP_WORDS * len(words)


@cache
def _stop_words() -> frozenset[str]:
    from bm25s.stopwords import STOPWORDS_EN_PLUS  # slow to import

    return frozenset(STOPWORDS_EN_PLUS)


@cache
def _stemmer() -> Any:
    import Stemmer

    return Stemmer.Stemmer("english")
