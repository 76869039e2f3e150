"""From one text format to another."""

import logging
from pathlib import Path

from knover.commands.corpus import read_corpus, write_corpus
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)

_BY_SUFFIX = {".csv": "csv", ".jsonl": "messages", ".json": "sharegpt"}


def run(plan: ToolPlan) -> None:
    path = Path(plan.options.files.output_file)
    suffix = Path(path.name.removesuffix(".gz")).suffix
    data_format = plan.options.tools.output_format or _BY_SUFFIX.get(suffix, "tsv")
    rows = [row for _, row in read_corpus(plan)]
    write_corpus(rows, data_format, path)
    logger.info(f"Wrote {len(rows):,} rows to {path}, as {data_format}.")
