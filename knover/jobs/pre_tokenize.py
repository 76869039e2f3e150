"""Raw data to tokenized data."""

import logging
from functools import lru_cache
from pathlib import Path

from knover.common.reading import TextFile
from knover.common.writing import replacing
from knover.data.dialogue import ROLE_MARK, TURN_SEPARATOR
from knover.data.formats.tsv import open_table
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

    table = open_table(TextFile(plan.data.paths[0]))
    columns = [name for name in table.columns if name]
    rows = 0
    with replacing(Path(plan.options.files.output_file)) as file:
        file.write("\t".join(columns) + "\n")
        for _, row in table:
            file.write("\t".join(converted(column, row[column]) for column in columns) + "\n")
            rows += 1
    logger.info(f"Wrote {rows:,} rows to {plan.options.files.output_file}.")
