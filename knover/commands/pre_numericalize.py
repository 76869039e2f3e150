"""Raw or tokenized data to numerical data."""

import logging
from pathlib import Path

from knover.common.writing import replacing
from knover.data.formats.numerical import format_record
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    with replacing(Path(plan.options.files.output_file)) as file:
        file.writelines(format_record(example.record) + "\n" for example in plan.data)
    logger.info(f"Wrote {plan.options.files.output_file}.")
