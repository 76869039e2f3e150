"""Knover's tables of src, tgt, knowledge and label: as text, or as pieces."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from knover.common.errors import Findings, UserError, did_you_mean, excerpt, some_of
from knover.common.reading import TextFile
from knover.common.registry import DATA_FORMATS
from knover.data.dialogue import ROLE_MARK, TURN_SEPARATOR, Dialogue, RowError, Turn
from knover.data.formats.base import DataFormat
from knover.data.table import Table
from knover.data.tokenizers.base import Tokenizer
from knover.data.tokenizers.sentence_piece import WORD_START

COLUMNS = ("src", "tgt", "knowledge", "label")
_LABELS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
_ROWS_INSPECTED = 20


def open_table(file: TextFile) -> Table:
    return Table(file, key_columns=("src", "tgt"))


@DATA_FORMATS.register("raw")
class RawFormat(DataFormat[dict[str, str]]):
    is_tokenized = False

    def inspect(self, path: Path, findings: Findings) -> set[str]:
        table = open_table(TextFile(path))
        if table.title_lines:
            findings.warnings.append(
                f"{path}: line {some_of(map(str, table.title_lines))} is above the header: not read."
            )
        for name in table.columns:
            if name and name not in COLUMNS:
                findings.warnings.append(
                    f"{path}: the column {excerpt(name)} is not used.{did_you_mean(name, COLUMNS)}"
                )
        rows = islice(table, _ROWS_INSPECTED)
        texts = [text for _, row in rows if (text := (row.get("src", "") + row.get("tgt", "")).strip())]
        if not self.is_tokenized and texts and all(text.startswith(WORD_START) for text in texts):
            raise UserError(f"{path} holds pieces, not text. Set data_format=tokenized.")
        if self.is_tokenized and texts and not any(WORD_START in text for text in texts):
            raise UserError(f"{path} holds text, not pieces. Set data_format=raw.")
        if not self.use_role and any(ROLE_MARK in text for text in texts):
            findings.warnings.append(f"{path} has roles after its turns. Without use_role=true they are read as text.")
        return set(table.columns) & set(COLUMNS)

    def rows(self, file: TextFile) -> Iterator[tuple[int, dict[str, str]]]:
        return iter(open_table(file))

    def parse(self, row: dict[str, str], tokenizer: Tokenizer) -> Dialogue:
        label = row.get("label")
        if label is not None and label.strip().lower() not in _LABELS:
            raise RowError(f"expected the label 0 or 1, found {excerpt(label)}.")
        return Dialogue(
            context=self.turns(row["src"]) if "src" in row else (),
            reply=self._turn(row["tgt"]) if "tgt" in row else None,
            knowledge=self.turns(row["knowledge"]) if "knowledge" in row else None,
            label=None if label is None else _LABELS[label.strip().lower()],
        )

    def turns(self, cell: str) -> tuple[Turn, ...]:
        return tuple(map(self._turn, cell.split(TURN_SEPARATOR)))

    def _turn(self, text: str) -> Turn:
        if self.use_role and ROLE_MARK in text:
            text, _, role = text.rpartition(ROLE_MARK)
            if not role.strip().isdecimal() or len(role.strip()) > 9:
                raise RowError(f"expected a role number after byte 0x01, found {excerpt(role)}.")
            return Turn(text.strip(), int(role), self.is_tokenized)
        if self.is_tokenized:
            text = text.replace(ROLE_MARK, " ")
        return Turn(text.strip(), None, self.is_tokenized)


@DATA_FORMATS.register("tokenized")
class TokenizedFormat(RawFormat):
    is_tokenized = True
