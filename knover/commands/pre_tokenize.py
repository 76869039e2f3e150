"""Raw data to tokenized data."""

import logging
from functools import lru_cache
from pathlib import Path

from knover.common.errors import UserError
from knover.common.reading import MAX_LINE_LENGTH
from knover.common.writing import replacing
from knover.config.data_options import RecordOptions
from knover.config.jobs import CHECKPOINT_JOBS, TOKENIZER_JOBS
from knover.data.builders.choice import make_builder
from knover.data.dialogue import ROLE_MARK, TURN_SEPARATOR
from knover.data.formats.detection import open_format
from knover.data.formats.tsv import TableFormat
from knover.data.rows import RowReader
from knover.data.tokenizers.sentence_piece import SentencePieceTokenizer
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan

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
        return tokenized(cell) if column in ("tgt", "topic") else " ".join(cell.split())

    source = open_format(plan.data.paths[0], plan.data.reading)
    if not isinstance(source, TableFormat):
        raise UserError(
            f"{source.file.path} is not a table. Make it one first, with python -m knover.tools.convert_data."
        )
    columns = [name for name in source.table().columns if name]
    reader = RowReader(plan.data.paths, plan.data.reading)
    # With room for everything, since nothing is cut here: this counts the unknown tokens.
    room = MAX_LINE_LENGTH
    counter = make_builder(tokenizer, RecordOptions(max_src_len=room, max_tgt_len=room, max_knowledge_len=room))
    with replacing(Path(plan.options.files.output_file)) as file:
        file.write("\t".join(columns) + "\n")
        for dialogue in reader.read(lambda _, dialogue: dialogue):
            counter.count(counter.build(dialogue))
            file.write("\t".join(converted(column, reader.row[column]) for column in columns) + "\n")
    counter.report(reader.name, "rows")
    reader.report()
    logger.info(f"Wrote {plan.options.files.output_file}.")


SPEC = JobSpec(
    name="pre_tokenize",
    summary="Convert raw data to tokenized data.",
    run=run,
    needs=Needs.TOKENIZER,
    kinds=CHECKPOINT_JOBS | TOKENIZER_JOBS,
    also_takes=("input_file", "output_file", "encoding", "skip_bad_rows"),
    data_option="input_file",
    reading={"use_role": True},
    prints_result=True,
)
