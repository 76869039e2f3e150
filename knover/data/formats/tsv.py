"""Tables of src, tgt, knowledge and label: Knover's TSV as text or as pieces, and CSV."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import cycle, islice
from typing import Any

from knover.common.errors import Findings, UserError, did_you_mean, excerpt, some_of
from knover.data.delimited import csv_line, is_plain_in_tsv, quoted_tsv_line
from knover.data.dialogue import ROLE_MARK, TURN_SEPARATOR, Dialogue, RowError, split_role
from knover.data.formats.base import DataFormat, Reading
from knover.data.formats.json_chats import MessagesFormat
from knover.data.message import ASSISTANT, SYSTEM, USER, Message, trim
from knover.data.parsing.names import Names, normal_form
from knover.data.parsing.records import task_fields
from knover.data.parsing.shapes import suggest_field_names
from knover.data.parsing.values import BAD_REPLIES, is_flag, take_marks, truth_of
from knover.data.remarks import Remarks
from knover.data.table import LINES_SEARCHED_FOR_HEADER, NoHeaderError, Table, read_header
from knover.data.tokenizers.sentence_piece import WORD_START

COLUMNS = ("src", "tgt", "knowledge", "label")
_KEY_COLUMNS = COLUMNS[:2]
_MARKS = ("label", "weight", "masked")
# With one of these, a row is more than Knover's table can say, and goes to the parser of records.
_RECORD_FIELDS = frozenset(
    {"messages", "history", "system", "tools", "chosen", "rejected", "reasoning", "media"}
    | {"references", "negative_responses"}
)
_TURN_FIELDS = ("src", "tgt", "prompt", "input", "messages", "content", "chosen")
_ROWS_INSPECTED = 20
_MOST_TURNS_WRITTEN = 1000
_LONGEST_COLUMN_NAME = 40
_ENDS_A_SENTENCE = re.compile("[.!?\u3002\uff01\uff1f]$")


class TableFormat(DataFormat[dict[str, str]]):
    is_tokenized = False
    is_csv = False

    @classmethod
    def is_header(cls, columns: Sequence[str], reading: Reading) -> bool:
        """Whether these are the columns of Knover's table, under its names or under those in field_names."""
        names = reading.names
        keys = names.record.keys_of(columns)

        def is_named(ours: str) -> bool:
            return ours in keys and (ours in names.own_fields or normal_form(keys[ours]) == ours)

        if keys.keys() & _RECORD_FIELDS or ("knowledge" in keys and not is_named("knowledge")):
            return False
        if "src" in keys:
            return not any(ours in names.own_fields for ours in ("prompt", "input", "context"))
        return is_named("tgt") and not keys.keys() & {"prompt", "input", "context"}

    @classmethod
    def recognises(cls, start: str) -> bool:
        if re.match(r'\[\s*\{|\{\s*"', start):  # JSON, whose text can look like a header
            return False
        lines = start.split("\n", LINES_SEARCHED_FOR_HEADER)[:LINES_SEARCHED_FOR_HEADER]
        return any(read_header(line, _KEY_COLUMNS) for line in lines)

    def table(self) -> Table:
        """A line that names src or tgt is the header. Failing that, one that names any field with a turn in it."""
        spellings = self.reading.names.record.spellings
        with suppress(NoHeaderError):
            return Table(self.file, _KEY_COLUMNS, self.is_csv, self.remarks)
        try:
            return Table(self.file, _header_names(spellings), self.is_csv, self.remarks)
        except NoHeaderError as error:
            raise self._with_remedies(error) from None

    def _with_remedies(self, error: NoHeaderError) -> UserError:
        """The first line is either a header with names of the user's own, or data."""
        cells, reading = [cell.strip() for cell in error.cells], self.reading
        if len(cells) < 2 or "numerical" in str(error):
            return error
        message = str(error)
        if all(
            len(cell) <= _LONGEST_COLUMN_NAME and cell.count(" ") < 3 and not _ENDS_A_SENTENCE.search(cell)
            for cell in cells
        ):
            needs_reply = reading.has_replies and not reading.allows_open_end
            place = f"{self.file.path}, {self.file.place(error.line)}"
            found = f"{place}: expected a header that names src or tgt, found the columns {some_of(cells, limit=12)}."
            if hint := suggest_field_names(dict.fromkeys(filter(None, cells), ""), reading.names, needs_reply):
                message = f"{found}{hint} If that line is not a header, add one."
        if self.file.container == "text" and "\t" in self.file.start.partition("\n")[0]:
            message += " If each line is a dialogue with tabs between its turns, set data_format=turns."
        return UserError(message)

    def resolved(self) -> DataFormat[Any]:
        if self.is_header(self._columns, self.reading) or self.is_tokenized:
            return self
        return TableOfRecords(self)

    @cached_property
    def _columns(self) -> list[str]:
        return self.table().columns

    @cached_property
    def keys(self) -> dict[str, str]:
        """The file's column for each of ours."""
        keys = self.reading.names.record.keys_of(self._columns)
        wanted = ("src", "tgt", "knowledge", *_MARKS) if self.reading.has_replies else ("src", "knowledge")
        return {ours: keys[ours] for ours in wanted if ours in keys}

    @cached_property
    def _mark_columns(self) -> list[str]:
        if not self.reading.has_replies:
            return []
        return [key for key, ours in self.reading.names.record.match(tuple(self._columns))[0] if ours in _MARKS]

    def inspect(self, findings: Findings) -> set[str]:
        path, names, keys = self.file.path, self.reading.names, self.keys
        table = self.table()
        _warn_of_titles(self, table, findings)
        for name in table.columns:
            is_used = name in keys.values() or name in self._mark_columns or normal_form(name) in names.task_columns
            if name and not is_used and not names.record.is_switched_off(name):
                hint = did_you_mean(name, [*COLUMNS, *self.reading.task_columns]) if name not in COLUMNS else ""
                findings.warnings.append(f"{path}: the column {excerpt(name)} is not used.{hint}")
        rows = [(line, row) for line, row in islice(table, _ROWS_INSPECTED) if isinstance(row, dict)]
        text_columns = [self.keys[ours] for ours in _KEY_COLUMNS if ours in self.keys]
        texts = [text for _, row in rows if (text := "".join(row.get(key, "") for key in text_columns).strip())]
        if not self.is_tokenized and texts and all(text.startswith(WORD_START) for text in texts):
            raise UserError(
                f"{path}, line {rows[0][0]}: expected text, found pieces: {excerpt(texts[0])}. "
                "Set data_format=tokenized."
            )
        if self.is_tokenized and texts and not any(WORD_START in text for text in texts):
            raise UserError(
                f"{path}, line {rows[0][0]}: expected pieces, found text: {excerpt(texts[0])}. Set data_format=raw."
            )
        if not self.reading.use_role and any(ROLE_MARK in text for text in texts):
            findings.warnings.append(f"{path} has roles after its turns. Without use_role=true they are read as text.")
        return (set(self.keys) & set(COLUMNS)) | set(task_fields(dict.fromkeys(table.columns, ""), names))

    def rows(self) -> Iterator[tuple[int, dict[str, str] | RowError]]:
        if not (self._mark_columns and self.reading.skips_bad_replies):
            return iter(self.table())
        return ((line, row) for line, row in self.table() if isinstance(row, RowError) or self._is_learnt(row))

    def _is_learnt(self, row: dict[str, str]) -> bool:
        try:
            weight, label, _ = self._marks(row)
        except RowError:  # `parse` reports it
            return True
        if label is False:
            self.remarks.warn(BAD_REPLIES)
        elif not weight:
            self.remarks["replies have weight 0, and are neither learnt nor scored"] += 1
        return weight != 0

    def _marks(self, row: dict[str, str]) -> tuple[float, bool | None, tuple[str, ...]]:
        cells = tuple([(key, row.get(key, "")) for key in self._mark_columns])
        return _read_marks(cells, self.reading.names, self.reading.needs_labels and not self.reading.keeps_label_text)

    def parse(self, row: dict[str, str]) -> Dialogue:
        keys, reading = self.keys, self.reading
        # A row's marks are about tgt. Nothing says that the earlier replies are good.
        earlier_weight = 0.0 if self._mark_columns else 1.0
        context = self._turns(row[keys["src"]], USER, ASSISTANT, earlier_weight) if "src" in keys else ()
        knowledge = self._turns(row[keys["knowledge"]], SYSTEM, SYSTEM) if "knowledge" in keys else None
        reply = label = None
        if "tgt" in keys:
            reply = _message(ASSISTANT, row[keys["tgt"]], reading.use_role, self.is_tokenized, 1.0)
            if not reply.content and not reading.allows_open_end:
                self.remarks["rows have an empty reply, and are used so"] += 1
        if self._mark_columns:
            weight, label, warnings = self._marks(row)
            reply = reply and reply._replace(weight=weight, label=label)
            for warning in () if reading.keeps_label_text else warnings:
                self.remarks.warn(warning)
        fields = task_fields(row, reading.names) if reading.task_columns else {}
        if reading.keeps_label_text and "label" in keys and not is_flag(row[keys["label"]].strip().removesuffix(".0")):
            fields["label"] = row[keys["label"]]
        return Dialogue(context, reply, knowledge, None if label is None else int(label), fields=fields)

    def _turns(self, cell: str, last_role: str, role_before: str, reply_weight: float = 1.0) -> tuple[Message, ...]:
        texts = cell.split(TURN_SEPARATOR)
        if "\n" not in cell:  # no indentation to keep, and the same turn is then the same text in every row
            texts = [text.strip(" ") for text in texts]
        roles = cycle((last_role, role_before) if len(texts) % 2 else (role_before, last_role))
        use_role, is_tokenized = self.reading.use_role, self.is_tokenized
        return tuple([_message(next(roles), text, use_role, is_tokenized, reply_weight) for text in texts])

    @classmethod
    def lines(cls, rows: Iterable[Dialogue]) -> Iterator[str]:
        """Plain, as Knover reads it, unless some text would not read back without quoting."""
        rows = _listed(rows)
        is_plain = all(map(is_plain_in_tsv, _cells(rows)))
        return map("\t".join if is_plain else quoted_tsv_line, _cells(rows))


class CsvFormat(TableFormat):
    is_csv = True

    @classmethod
    def lines(cls, rows: Iterable[Dialogue]) -> Iterator[str]:
        return map(csv_line, _cells(_listed(rows)))


class TokenizedFormat(TableFormat):
    is_tokenized = True


class TableOfRecords(MessagesFormat):
    """A table with other columns than Knover's, such as a question and an answer."""

    def __init__(self, table_format: TableFormat) -> None:
        super().__init__(table_format.file, table_format.reading, table_format.remarks)
        self._table = table_format.table

    def records(self) -> Iterator[tuple[int, Any]]:
        return iter(self._table())

    def inspect(self, findings: Findings) -> set[str]:
        _warn_of_titles(self, self._table(), findings)
        return super().inspect(findings)


def _header_names(spellings: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    """The names by which a header may call a column of turns, with Knover's own first."""
    names = [*_KEY_COLUMNS]
    for theirs, ours in spellings:
        if ours in _TURN_FIELDS:
            names += [theirs.lower().replace("_", gap) for gap in ("_", " ", "")]
    return tuple(dict.fromkeys(names))


def _warn_of_titles(source: DataFormat[Any], table: Table, findings: Findings) -> None:
    if table.title_lines:
        lines = some_of(map(str, table.title_lines))
        findings.warnings.append(f"{source.file.path}: line {lines} is above the header: not read.")


@lru_cache  # a column of marks has few different values
def _read_marks(
    cells: tuple[tuple[str, str], ...], names: Names, needs_label: bool
) -> tuple[float, bool | None, tuple[str, ...]]:
    """The weight and the label that a row's marks give its reply, and any warnings."""
    remarks = Remarks()
    found = names.record.read(dict(cells), remarks)
    if needs_label and "label" in found and truth_of(found["label"]) is None:
        raise RowError(f"expected the label 0 or 1, found {excerpt(str(found['label']))}.")
    return *take_marks(found, remarks), tuple(remarks)


@lru_cache(4096)  # neighbouring rows repeat each other's turns
def _message(role: str, text: str, use_role: bool, is_tokenized: bool, reply_weight: float) -> Message:
    role_id = None
    if use_role and ROLE_MARK in text:
        text, role_id = split_role(text)
    elif is_tokenized:
        text = text.replace(ROLE_MARK, " ")
    # Spaces before a cell's only line are a slip of the keyboard, not indentation.
    text = trim(text) if "\n" in text else text.strip()
    return Message(role, text, role_id, is_tokenized, reply_weight if role == ASSISTANT else 1.0)


def _listed(rows: Iterable[Dialogue]) -> list[Dialogue]:
    """A table repeats the context in every row, so its size grows with the square of a conversation's length."""
    listed = []
    for row in rows:
        if row.conversation and len(row.conversation.messages) > _MOST_TURNS_WRITTEN:
            raise UserError(
                f"A conversation has {len(row.conversation.messages):,} turns, and a table takes at most "
                f"{_MOST_TURNS_WRITTEN:,}, since each row repeats its context. Set output_format=messages."
            )
        listed.append(row)
    return listed


def _cells(rows: Sequence[Dialogue]) -> Iterator[list[str]]:
    """The header, then the rows, with only the columns that some row needs."""

    def joined(turns: Sequence[Message]) -> str:
        return f" {TURN_SEPARATOR} ".join(
            turn.content if turn.role_id is None else f"{turn.content}{ROLE_MARK}{turn.role_id}" for turn in turns
        )

    def every_cell(row: Dialogue) -> list[str | None]:
        context = [turn for turn in row.context if turn.role != SYSTEM]
        background = [*row.background(), *(turn for turn in row.context if turn.role == SYSTEM)]
        label = row.label
        if label is None and row.reply and not row.reply.is_learnt:
            label = 0
        return [
            joined(context) if context else None,
            joined([row.reply]) if row.reply else None,
            joined(background) if background or row.knowledge is not None else None,
            row.fields.get("label", None if label is None else str(label)),
        ]

    used = sorted({index for row in rows for index, cell in enumerate(every_cell(row)) if cell is not None})
    yield [COLUMNS[index] for index in used]
    for cells in map(every_cell, rows):
        yield [cells[index] or "" for index in used]
