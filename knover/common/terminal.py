"""Text that is safe to show in a terminal."""

import re
from collections.abc import Callable

# Control characters but the tab and the line feed, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, escape: Callable[[str], str] = lambda character: ascii(character)[1:-1]) -> str:
    """Each character that a terminal would obey is spelt out."""
    return _UNSAFE.sub(lambda found: escape(found.group()), text)


def printable_json(text: str) -> str:
    return printable(text, lambda character: f"\\u{ord(character):04x}")
