"""What a file that is not UTF-8 probably is. This is for error messages: nothing is decoded on a guess."""

import codecs
import re

_KANA = re.compile("[\u3041-\u30ff]")
_HIGH_BYTES = re.compile(rb"[\x80-\xff]+")


def is_plainly_utf8(sample: bytes) -> bool:
    """Other encodings almost never form valid UTF-8 by accident."""
    return not sample.isascii() and _decoded(sample, "utf-8") is not None


def likely_encoding(sample: bytes) -> str | None:
    if sample.count(0) > len(sample) // 8:
        return "utf-16-le" if sample[1::2].count(0) > sample[::2].count(0) else "utf-16-be"
    runs = _HIGH_BYTES.findall(sample)
    if not runs or is_plainly_utf8(sample):
        return None
    for name in ("shift_jis", "cp932"):
        text = _decoded(sample, name) or ""
        if 10 * len(_KANA.findall(text)) > sum(not char.isascii() for char in text):
            return name
    if sum(map(len, runs)) < 1.5 * len(runs):  # accents come one at a time, and Chinese in pairs of bytes
        return "cp1252"
    return next((name for name in ("gbk", "gb18030", "cp1252") if _decoded(sample, name)), None)


def _decoded(sample: bytes, encoding: str) -> str | None:
    """The sample may stop in the middle of a character."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeError:
        return None
