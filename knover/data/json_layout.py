"""Where the records are in a JSON document, judged from an outline that has only the start of each value."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from knover.data.selection import SPLIT_NAMES, Selection

IsRecord = Callable[[Any], bool]

OUTLINE_WIDTH = 50
"""How many children of each array and object an outline has."""

_WRAPPER_NAMES = ("data", "dialogues", "dialogs", "examples", "records", "rows", "items")


class Shape(Enum):
    VALUES = auto()  # record record ...
    LIST = auto()  # [record, record]
    KEYED = auto()  # {"id": record, "id": record}
    COLUMNS = auto()  # {"prompt": ["a", "b"], "completion": ["c", "d"]}
    INDEXED_COLUMNS = auto()  # {"prompt": {"0": "a"}, "completion": {"0": "c"}}, as pandas writes by default
    ROWS = auto()  # {"columns": ["prompt", "completion"], "data": [["a", "c"]]}


class Layout(NamedTuple):
    shape: Shape
    path: tuple[str, ...] = ()
    """The keys that lead from the top of the document to the value of that shape."""
    unread: tuple[str, ...] = ()
    """The other keys on the way that hold an array or an object, such as other splits."""
    columns: tuple[str, ...] = ()


def find_layout(outline: Any, is_record: IsRecord, selection: Selection, source: object) -> Layout:
    """Where no value is a record, this still takes the likeliest, so that the refusal shows a record's keys."""
    path: list[str] = []
    unread: list[str] = []
    while isinstance(outline, dict):
        if shape := _column_shape(outline, is_record):
            return Layout(shape, tuple(path), tuple(unread), tuple(outline))
        if outline.keys() - {"index"} == {"columns", "data"} and isinstance(outline["columns"], list):
            return Layout(Shape.ROWS, (*path, "data"), tuple(unread), tuple(map(str, outline["columns"])))
        if is_record(outline):
            return Layout(Shape.VALUES, tuple(path), tuple(unread))
        key = _key_to_follow(outline, is_record, selection, source)
        if key is None:
            values = outline.values()
            has_dialogues = any(is_record(value) or (value and is_list_of_pairs(value)) for value in values)
            is_keyed = has_dialogues or all(isinstance(value, dict) for value in values)
            return Layout(Shape.KEYED if is_keyed else Shape.VALUES, tuple(path), tuple(unread))
        path.append(key)
        unread += [other for other, value in outline.items() if other != key and isinstance(value, dict | list)]
        outline = outline[key]
    is_list = isinstance(outline, list) and (any(map(is_record, outline)) or not is_record(outline))
    return Layout(Shape.LIST if is_list else Shape.VALUES, tuple(path), tuple(unread))


def _key_to_follow(outline: dict[str, Any], is_record: IsRecord, selection: Selection, source: object) -> str | None:
    """The key of the split or the wrapper that holds the records, or None if the keys are ids."""

    def holds_records(value: Any) -> bool:
        if isinstance(value, list):
            return any(map(is_record, value))
        if not isinstance(value, dict):
            return False
        if is_record(value):
            return _column_shape(value, is_record) is not None
        return any(is_record(child) or holds_records(child) for child in value.values())

    candidates = [key for key, value in outline.items() if holds_records(value)]
    if not candidates and not any(map(is_record, outline.values())):
        usual = (*SPLIT_NAMES, *_WRAPPER_NAMES)
        candidates = [key for key, value in outline.items() if key.lower() in usual and isinstance(value, list)]
    if not candidates or len(candidates) == OUTLINE_WIDTH:
        return None
    if found := selection.find_split(candidates):
        return found
    if not any(key.lower() in SPLIT_NAMES for key in candidates):
        wrappers = [key for key in candidates if key.lower() in _WRAPPER_NAMES] or candidates
        if len(wrappers) == 1:
            return wrappers[0]
        if all(is_list_of_pairs(outline[key]) for key in candidates):
            return None
    return selection.choose_split(candidates, source)


def is_list_of_pairs(value: Any) -> bool:
    """One dialogue as [[user, assistant], ...], which also looks like a list of dialogues of two turns."""
    return isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)


def _column_shape(outline: dict[str, Any], is_record: IsRecord) -> Shape | None:
    columns = list(outline.values())
    if len(columns) < 2:
        return None
    if all(isinstance(column, dict) and column and column.keys() == columns[0].keys() for column in columns):
        first_row = {name: next(iter(column.values())) for name, column in outline.items()}
        return Shape.INDEXED_COLUMNS if all(map(str.isdecimal, columns[0])) and is_record(first_row) else None
    if all(isinstance(column, list) and len(column) == len(columns[0]) > 1 for column in columns):
        first_row = {name: column[0] for name, column in outline.items()}
        holds_messages = any(isinstance(value, dict) for value in first_row.values())
        return Shape.COLUMNS if not holds_messages and is_record(first_row) else None
    return None
