"""Finished records: `token_ids;type_ids;pos_ids[;role_ids]` on each line."""

from collections.abc import Iterator

from knover.common.errors import Findings, excerpt
from knover.data.dialogue import RowError
from knover.data.formats.base import DataFormat
from knover.data.record import REPLY_TYPE, Record


class NumericalFormat(DataFormat[str]):
    def inspect(self, findings: Findings) -> set[str]:
        first = next(self.rows(), None)
        if first and first[1].count(";") == 3 and not self.reading.use_role:
            findings.warnings.append(f"{self.file.path} has role ids, which are not used without use_role=true.")
        return {"src", "tgt"}

    def rows(self) -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in self.file if line.strip("; \t"))

    def parse(self, row: str) -> Record:
        try:
            fields = [list(map(int, field.split())) for field in row.strip('; \t"').split(";")]
        except ValueError:
            fields = []
        if len(fields) not in (3, 4):
            raise RowError(
                f"expected token_ids;type_ids;pos_ids[;role_ids], found {excerpt(row)}. "
                "For text, set data_format to raw or tokenized."
            )
        if len({len(field) for field in fields}) > 1:
            raise RowError(f"expected fields of equal length, found {', '.join(str(len(f)) for f in fields)} numbers.")
        if min(map(min, fields)) < 0:
            raise RowError(f"expected no negative ids, found {min(map(min, fields))}.")
        if self.reading.use_role and len(fields) == 3:
            raise RowError("use_role=true needs a fourth field. Run pre_numericalize with --use_role true.")
        tokens = fields[0]
        if self.reading.bos_id not in tokens:
            raise RowError(
                f"expected a BOS (id {self.reading.bos_id}) to start the reply. Was it made with this tokenizer?"
            )
        reply_start = len(tokens) - 1 - tokens[::-1].index(self.reading.bos_id)
        if self.reading.allows_open_end and fields[1][reply_start] != REPLY_TYPE:
            raise RowError(f"expected a BOS of type {REPLY_TYPE} after the context, to start the reply. Add it.")
        return Record(tokens, fields[1], fields[2], fields[3] if self.reading.use_role else None, reply_start)


def format_record(record: Record) -> str:
    fields = (record.token_ids, record.type_ids, record.pos_ids, record.role_ids)
    return ";".join(" ".join(map(str, field)) for field in fields if field is not None)
