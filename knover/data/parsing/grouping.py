"""Files with one utterance or one exchange in each row, gathered into a record for each conversation."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain, islice, pairwise
from typing import Any

from knover.common.errors import excerpt
from knover.data.dialogue import RowError
from knover.data.groups import Groups
from knover.data.parsing.messages import transcript_messages
from knover.data.parsing.names import Names, is_blank
from knover.data.parsing.trees import as_number
from knover.data.remarks import Remarks

Records = Iterator[tuple[int, Any]]
Row = Mapping[str, Any]

_ROWS_INSPECTED = 20
_WHOLE_DIALOGUE_FIELDS = frozenset({"messages", "chosen", "history", "src", "replies"})


def grouped(read: Callable[[], Records], names: Names, remarks: Remarks) -> Records:
    """The records of `read()`, unchanged unless they are parts of conversations. It is then called a second time."""
    records = read()
    first = list(islice(records, _ROWS_INSPECTED))
    rows = [record for _, record in first if isinstance(record, Mapping)]
    keys = names.record.keys_of(dict.fromkeys(key for row in rows for key in row))
    if "conversation_id" not in keys and "parent_id" not in keys and "id" in keys and _repeats(rows, keys["id"]):
        keys["conversation_id"] = keys["id"]
    if not (_are_utterances(rows, keys) or _are_exchanges(rows, keys)):
        return chain(first, records)
    return _Grouping(names, keys, remarks).conversations(chain(first, records), read)


def _repeats(rows: list[Row], key: str) -> bool:
    values = [str(row[key]) for row in rows if not is_blank(row.get(key))]
    return len(set(values)) < len(values)


def _are_utterances(rows: list[Row], keys: Mapping[str, str]) -> bool:
    if "content" not in keys or keys.keys() & (_WHOLE_DIALOGUE_FIELDS | {"tgt"}):
        return False
    if "role" in keys:
        return True
    text = rows[0].get(keys["content"])
    is_one_turn = isinstance(text, str) and not transcript_messages(text) and "__eou__" not in text
    return is_one_turn and bool(keys.keys() & {"conversation_id", "parent_id"})


def _are_exchanges(rows: list[Row], keys: Mapping[str, str]) -> bool:
    """Rows of a question and its answer, whose conversation id recurs. Not several answers to one question."""
    if not {"conversation_id", "prompt", "tgt"} <= keys.keys() or keys.keys() & (_WHOLE_DIALOGUE_FIELDS | {"context"}):
        return False
    if keys["conversation_id"] == keys.get("id") and "turn" not in keys:
        return False
    prompts = [row.get(keys["prompt"]) for row in rows]
    if not all(isinstance(prompt, str) for prompt in prompts) or any(a == b for a, b in pairwise(prompts)):
        return False
    return "turn" in keys or _repeats(rows, keys["conversation_id"])


class _Grouping:
    """A first pass counts each conversation's rows, so that the second holds only those that are not yet complete."""

    def __init__(self, names: Names, keys: Mapping[str, str], remarks: Remarks) -> None:
        self._names = names
        self._remarks = remarks
        self._keys = keys
        self._numbers: dict[str, int] = {}  # of messages that are linked by their parents alone
        self._links: list[tuple[int, int]] = []
        self._trees = Groups(0)

    def conversations(self, first_pass: Records, read: Callable[[], Records]) -> Records:
        if "conversation_id" not in self._keys and "parent_id" not in self._keys:
            yield from self._without_ids(first_pass)
            return
        remaining = self._count(row for _, row in first_pass if isinstance(row, Mapping))
        open_groups: dict[Hashable, list[tuple[int, Row]]] = defaultdict(list)
        for line, row in read():
            if not isinstance(row, Mapping):
                yield line, row
                continue
            group = self._group_of(row)
            if group == "":
                key = excerpt(self._keys["conversation_id"])
                yield line, RowError(f"expected {key} to name this row's conversation, found it empty.")
                continue
            open_groups[group].append((line, row))
            remaining[group] -= 1
            if not remaining[group]:
                yield from self._records_of(open_groups.pop(group))

    def _value(self, row: Row, field: str) -> str:
        value = row.get(self._keys.get(field, ""))
        if isinstance(value, float) and value.is_integer():  # pandas makes floats of a column with gaps
            value = int(value)
        text = "" if is_blank(value) else str(value).strip()
        return text.removesuffix(".0") if text.removesuffix(".0").isdecimal() else text

    def _count(self, rows: Iterator[Row]) -> Counter[Hashable]:
        if "conversation_id" in self._keys:
            return Counter(self._value(row, "conversation_id") for row in rows)
        own_numbers = []
        for row in rows:
            own_numbers.append(self._number(self._value(row, "id")))
            if parent := self._parent(row):
                self._links.append((own_numbers[-1], self._number(parent)))
        self._trees = Groups(len(self._numbers))
        for child, parent_number in self._links:
            self._trees.join(child, parent_number)
        return Counter(map(self._trees.root, own_numbers))

    def _number(self, message_id: str) -> int:
        return self._numbers.setdefault(message_id, len(self._numbers))

    def _parent(self, row: Row) -> str:
        parent = self._value(row, "parent_id")
        return "" if parent.lower() in ("none", "null", "nan", "-1") else parent

    def _group_of(self, row: Row) -> Hashable:
        if "conversation_id" in self._keys:
            return self._value(row, "conversation_id")
        return self._trees.root(self._numbers[self._value(row, "id")])

    def _without_ids(self, records: Records) -> Records:
        """A conversation ends where the turn numbers start again, or else with the file."""
        rows: list[tuple[int, Row]] = []
        for line, row in records:
            if not isinstance(row, Mapping):
                yield line, row
                continue
            if rows and "turn" in self._keys and self._turn(row) < self._turn(rows[-1][1]) < math.inf:
                yield from self._records_of(rows)
                rows = []
            rows.append((line, row))
        if "turn" not in self._keys:
            self._remarks.warn(
                "utterances have no conversation id, and are read as one conversation "
                "(name its column with field_names=conversation_id=NAME)",
                len(rows),
            )
        yield from self._records_of(rows)

    def _turn(self, row: Row) -> float:
        return as_number(self._value(row, "turn"))

    def _records_of(self, rows: list[tuple[int, Row]]) -> Records:
        self._remarks.records += len(rows) - 1  # the parser counts one
        if any(self._parent(row) for _, row in rows):
            yield from self._trees_of(rows)
            return
        ordered = [row for _, row in rows]
        if all(math.isfinite(self._turn(row)) for row in ordered):
            ordered.sort(key=self._turn)
        elif "turn" in self._keys:
            self._remarks["conversations have a turn without a number, and are read in the order of the file"] += 1
        yield rows[0][0], ordered

    def _trees_of(self, rows: list[tuple[int, Row]]) -> Records:
        """Nest each row in its parent. A tree with a row that cannot be placed is one bad record."""
        replies_key = next(theirs for theirs, ours in self._names.record.spellings if ours == "replies")
        nodes = {self._value(row, "id"): {**row, replies_key: []} for _, row in rows}
        if len(nodes) < len(rows) or "" in nodes:
            yield (
                rows[0][0],
                RowError("expected each linked message to have an id of its own. Name it in field_names=id=."),
            )
            return
        roots = []
        for line, row in rows:
            node, parent = nodes[self._value(row, "id")], self._parent(row)
            if not parent:
                roots.append((line, node))
            elif parent in nodes:
                nodes[parent][replies_key].append(node)
            else:
                yield (
                    line,
                    RowError(f"expected a message with the id {excerpt(parent)}, this one's parent, found none."),
                )
                return
        if not roots:
            yield rows[0][0], RowError("expected a first message, without a parent, found messages linked in a circle.")
        yield from roots
