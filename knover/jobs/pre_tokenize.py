"""Raw data to tokenized data."""

import logging
from functools import lru_cache
from pathlib import Path

from knover.common.errors import UserError
from knover.common.writing import replacing
from knover.data.dialogue import ROLE_MARK, TURN_SEPARATOR, RowError
from knover.data.formats.detection import open_format
from knover.data.formats.tsv import TableFormat
from knover.data.tokenizers.sentence_piece import SentencePieceTokenizer
from knover.jobs.plan import Plan

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    tokenizer = plan.tokenizer
    assert isinstance(tokenizer, SentencePieceTokenizer)

    @lru_cache(4096)
    def tokenized(turn: str) -> str:
        text, mark, role = turn.rpartition(ROLE_MARK) if ROLE_MARK in turn else (turn, "", "")
        return " ".join(tokenizer.pieces(text)) + mark + role.strip()

    def converted(column: str, cell: str) -> str:
        if column in ("src", "knowledge"):
            return f" {TURN_SEPARATOR} ".join(map(tokenized, cell.split(TURN_SEPARATOR)))
        return tokenized(cell) if column == "tgt" else " ".join(cell.split())

    source = open_format(plan.data.paths[0], plan.data.reading)
    if not isinstance(source, TableFormat):
        raise UserError(
            f"{source.file.path} is not a table. Make it one first, with python -m knover.tools.convert_data."
        )
    table = source.table()
    columns = [name for name in table.columns if name]
    rows = 0
    with replacing(Path(plan.options.files.output_file)) as file:
        file.write("\t".join(columns) + "\n")
        for line, row in table:
            if isinstance(row, RowError):
                raise UserError(f"{source.file.path}, line {line}: {row}")
            file.write("\t".join(converted(column, row[column]) for column in columns) + "\n")
            rows += 1
    logger.info(f"Wrote {rows:,} rows to {plan.options.files.output_file}.")
