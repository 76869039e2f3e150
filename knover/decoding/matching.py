"""Finding markers and JSON values in a text that is still being written."""

import json
import re
from collections.abc import Sequence

_NUMBER_SO_FAR = re.compile(r"[-+.\deE]+")


def overlap(items: Sequence[object], pattern: Sequence[object]) -> int:
    """The length of the longest suffix of `items` that is a proper prefix of `pattern`."""
    sizes = range(min(len(items), len(pattern) - 1), 0, -1)
    return next((size for size in sizes if items[-size:] == pattern[:size]), 0)


def end_of_json(text: str, start: int) -> int:
    """Where the value that begins at `start` ends: at the text's end, if it is unfinished."""
    if number := _NUMBER_SO_FAR.match(text, start):
        return number.end()
    try:
        return json.JSONDecoder(parse_int=str).raw_decode(text, start)[1]  # Python refuses very long integers
    except (ValueError, RecursionError):
        return len(text)
