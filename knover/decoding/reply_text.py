"""From a reply's tokens to its text: whole, or as far as no later token can change it."""

from collections.abc import Sequence

from knover.data.tokenizers.base import Tokenizer, without_chinese_spaces

Ids = tuple[int, ...]


def stop_texts(given: str | Sequence[str] | None) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given or []
    return tuple(text for text in texts if text)


class ReplyText:
    def __init__(self, tokenizer: Tokenizer, is_cn: bool, stop: Sequence[str] = ()) -> None:
        """`stop`: texts that end the reply, and are not part of it."""
        self._tokenizer = tokenizer
        self._is_cn = is_cn
        self._stop = stop

    def has_ended(self, ids: Ids) -> bool:
        if len(self._tokenizer.without_ending(ids)) < len(ids):
            return True
        return bool(self._stop) and self._stop_index(self._decoded(ids)) is not None

    def whole(self, ids: Ids) -> str:
        text = self._decoded(self._tokenizer.without_ending(ids))
        return text[: self._stop_index(text)].rstrip()

    def settled(self, ids: Ids) -> str:
        """An unfinished reply's text, less an end that may be part of an end marker, a stop text or a character."""
        held_back = max(_overlap(ids, ending) for ending in self._tokenizer.endings)
        text = self._decoded(ids[: len(ids) - held_back]).rstrip("\ufffd")
        held_back = max((_overlap(text, stop) for stop in self._stop), default=0)
        return text[: len(text) - held_back].rstrip()

    def _decoded(self, ids: Ids) -> str:
        text = self._tokenizer.decode(ids)
        return without_chinese_spaces(text) if self._is_cn else text

    def _stop_index(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stop if stop in text), default=None)


def _overlap(items: Sequence[object], pattern: Sequence[object]) -> int:
    """The length of the longest suffix of `items` that is a proper prefix of `pattern`."""
    sizes = range(min(len(items), len(pattern) - 1), 0, -1)
    return next((size for size in sizes if items[-size:] == pattern[:size]), 0)
