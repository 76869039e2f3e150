"""A corpus into training, validation and test files."""

import logging
from pathlib import Path

from knover.commands.corpus import read_corpus, write_corpus
from knover.common.errors import UserError
from knover.common.writing import new_folder
from knover.data.formats.detection import format_name
from knover.data.splitting import deal, related_rows
from knover.planning.data_plan import reading_of
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)

_SUFFIXES = {"tsv": "tsv", "csv": "csv", "messages": "jsonl", "sharegpt": "json", "alpaca": "json"}


def run(plan: ToolPlan) -> None:
    options = plan.options
    sources, rows = zip(*read_corpus(plan), strict=True)
    groups = related_rows(rows, sources)
    parts = deal(
        groups, {"valid": options.tools.valid_share, "test": options.tools.test_share}, options.run.random_seed
    )
    if empty := [name for name, indices in parts.items() if not indices]:
        raise UserError(
            f"{options.files.input_file} has {len(groups):,} unrelated dialogue(s), which leaves {empty[0]} empty. "
            "Add data, or change valid_share and test_share."
        )
    own_format = "csv" if ".csv" in plan.paths[0].suffixes else format_name(plan.paths[0], reading_of(options))
    data_format = options.tools.output_format or own_format
    names = {part: f"{part}.{_SUFFIXES.get(data_format, 'txt')}" for part in parts}
    with new_folder(Path(options.run.save_path)) as folder:
        for part, indices in parts.items():
            write_corpus([rows[index] for index in indices], data_format, folder / names[part])
    sizes = ", ".join(f"{names[part]} ({len(indices):,} rows)" for part, indices in parts.items())
    logger.info(f"{len(rows):,} rows in {len(groups):,} unrelated dialogues. Wrote {sizes} in {options.run.save_path}.")
