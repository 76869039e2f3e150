"""A passage, and how a section of a document is split into passages."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from knover.data.dialogue import knowledge_text
from knover.retrieval.terms import UNSPACED

TITLE_SEPARATOR = " > "

_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]{{1,30}}|\S")
# Where a text that is too long may be split, from the best place to the worst: after a paragraph, a line, a sentence
# or a clause. Each matches the empty string, so that the pieces add up to the text.
_BREAKS = tuple(
    re.compile(pattern)
    for pattern in (r"(?<=\n\n)", r"(?<=\n)", r"(?<=[.!?]\s)|(?<=[。！？])", r"(?<=[,;:]\s)|(?<=[，；、])", r"(?<=\s)")
)


class Passage(NamedTuple):
    id: str
    """An entry's own id, or else the file and the heading's anchor. The passages of one section share it."""
    file: str
    """Relative to the folder of documents."""
    titles: tuple[str, ...]
    """From the document's title down to the nearest heading."""
    text: str
    url: str = ""

    @property
    def title(self) -> str:
        return TITLE_SEPARATOR.join(self.titles)

    @property
    def titled_text(self) -> str:
        """What is indexed, and what a model is given."""
        return knowledge_text(self.title, self.text)


class Section(NamedTuple):
    """The text below one heading, or one entry of a table."""

    titles: tuple[str, ...]
    text: str
    anchor: str = ""
    """Where it is in its file."""
    id: str = ""
    url: str = ""


def count_words(text: str) -> int:
    return len(_WORD.findall(text))


def first_words(text: str, count: int) -> str:
    ends = [word.end() for word in _WORD.finditer(text)][:count]
    return text[: ends[-1]] if ends else ""


def passages_of(sections: Iterable[Section], file: str, max_words: int) -> Iterator[Passage]:
    for section in sections:
        own_id = section.id or (f"{file}#{section.anchor}" if section.anchor else file)
        for text in split_text(section.text, max_words):
            yield Passage(own_id, file, section.titles, text, section.url)


def split_text(text: str, max_words: int) -> list[str]:
    """Pieces of at most `max_words`. Nothing is lost but the white space between them."""
    pieces = (piece.strip("\n").rstrip() for piece in _split(text, max_words, level=0))
    return [piece for piece in pieces if piece]


def _split(text: str, max_words: int, level: int) -> Iterator[str]:
    """Join as many parts as fit. A part that is too long alone is split at the next kind of break."""
    if count_words(text) <= max_words:
        yield text
        return
    if level == len(_BREAKS):
        starts = [word.start() for word in _WORD.finditer(text)][max_words::max_words]
        yield from (text[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True))
        return
    joined, size = "", 0
    for part in _BREAKS[level].split(text):
        words = count_words(part)
        if size + words > max_words:
            yield joined
            joined, size = "", 0
        if words > max_words:
            yield from _split(part, max_words, level + 1)
        else:
            joined, size = joined + part, size + words
    yield joined
