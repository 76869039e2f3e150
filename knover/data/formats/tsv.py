"""Tables of src, tgt, knowledge and label: Knover's TSV as text or as pieces, and CSV."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice

from knover.common.errors import Findings, UserError, did_you_mean, excerpt, some_of
from knover.data.delimited import csv_line, is_plain_in_tsv, quoted_tsv_line
from knover.data.dialogue import ROLE_MARK, TURN_SEPARATOR, Dialogue, RowError, Turn
from knover.data.formats.base import DataFormat
from knover.data.table import LINES_SEARCHED_FOR_HEADER, Table, read_header
from knover.data.tokenizers.sentence_piece import WORD_START

COLUMNS = ("src", "tgt", "knowledge", "label")
_KEY_COLUMNS = COLUMNS[:2]
_LABELS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
_ROWS_INSPECTED = 20


class TableFormat(DataFormat[dict[str, str]]):
    is_tokenized = False
    is_csv = False

    @classmethod
    def recognises(cls, start: str) -> bool:
        if re.match(r'\[\s*\{|\{\s*"', start):  # JSON, whose text can look like a header
            return False
        lines = start.split("\n", LINES_SEARCHED_FOR_HEADER)[:LINES_SEARCHED_FOR_HEADER]
        return any(read_header(line, _KEY_COLUMNS) for line in lines)

    def table(self) -> Table:
        return Table(self.file, _KEY_COLUMNS, self.is_csv, self.remarks)

    def inspect(self, findings: Findings) -> set[str]:
        path, table = self.file.path, self.table()
        if table.title_lines:
            findings.warnings.append(
                f"{path}: line {some_of(map(str, table.title_lines))} is above the header: not read."
            )
        for name in table.columns:
            if name and name not in COLUMNS:
                findings.warnings.append(
                    f"{path}: the column {excerpt(name)} is not used.{did_you_mean(name, COLUMNS)}"
                )
        rows = [(line, row) for line, row in islice(table, _ROWS_INSPECTED) if isinstance(row, dict)]
        texts = [text for _, row in rows if (text := (row.get("src", "") + row.get("tgt", "")).strip())]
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
        return set(table.columns) & set(COLUMNS)

    def rows(self) -> Iterator[tuple[int, dict[str, str] | RowError]]:
        return iter(self.table())

    def parse(self, row: dict[str, str]) -> Dialogue:
        label = row.get("label")
        if self.reading.needs_labels and label is not None and label.strip().lower() not in _LABELS:
            raise RowError(f"expected the label 0 or 1, found {excerpt(label)}.")
        if "tgt" in row and not self.reading.allows_open_end and not row["tgt"].strip():
            self.remarks["rows have an empty reply, and are used so"] += 1
        return Dialogue(
            self._turns(row["src"]) if "src" in row else (),
            _turn(row["tgt"], self.reading.use_role, self.is_tokenized) if "tgt" in row else None,
            self._turns(row["knowledge"]) if "knowledge" in row else None,
            None if label is None else _LABELS.get(label.strip().lower()),
        )

    def _turns(self, cell: str) -> tuple[Turn, ...]:
        return tuple(
            [_turn(text.strip(" "), self.reading.use_role, self.is_tokenized) for text in cell.split(TURN_SEPARATOR)]
        )

    @classmethod
    def lines(cls, rows: Sequence[Dialogue]) -> Iterator[str]:
        """Plain, as Knover reads it, unless some text would not read back without quoting."""
        is_plain = all(map(is_plain_in_tsv, _cells(rows)))
        return map("\t".join if is_plain else quoted_tsv_line, _cells(rows))


class CsvFormat(TableFormat):
    is_csv = True

    @classmethod
    def lines(cls, rows: Sequence[Dialogue]) -> Iterator[str]:
        return map(csv_line, _cells(rows))


class TokenizedFormat(TableFormat):
    is_tokenized = True


@lru_cache(4096)  # neighbouring rows repeat each other's turns
def _turn(text: str, use_role: bool, is_tokenized: bool) -> Turn:
    if use_role and ROLE_MARK in text:
        text, _, role = text.rpartition(ROLE_MARK)
        if not role.strip().isdecimal() or len(role.strip()) > 9:
            raise RowError(f"expected a role number after byte 0x01, found {excerpt(role)}.")
        return Turn(text.strip(), int(role), is_tokenized)
    return Turn((text.replace(ROLE_MARK, " ") if is_tokenized else text).strip(), None, is_tokenized)


def _cells(rows: Sequence[Dialogue]) -> Iterator[list[str]]:
    """The header, then the rows, with only the columns that some row needs."""

    def joined(turns: Sequence[Turn]) -> str:
        return f" {TURN_SEPARATOR} ".join(
            turn.text + (f"{ROLE_MARK}{turn.role}" * (turn.role is not None)) for turn in turns
        )

    def every_cell(row: Dialogue) -> list[str | None]:
        has_knowledge = row.knowledge is not None or row.system
        return [
            joined(row.context) if row.context else None,
            joined([row.reply]) if row.reply else None,
            joined(row.background()) if has_knowledge else None,
            None if row.label is None else str(row.label),
        ]

    used = sorted({index for row in rows for index, cell in enumerate(every_cell(row)) if cell is not None})
    yield [COLUMNS[index] for index in used]
    for cells in map(every_cell, rows):
        yield [cells[index] or "" for index in used]
