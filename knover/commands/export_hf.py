"""A checkpoint as a Hugging Face folder."""

import logging
from pathlib import Path

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.hugging_face.export import export
from knover.common.writing import new_folder
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    checkpoint = plan.start.checkpoint
    assert checkpoint
    checkpoint.verify(for_resuming=False)
    weights = checkpoint.merged() if isinstance(checkpoint, AdapterCheckpoint) else checkpoint
    with new_folder(Path(plan.options.run.save_path)) as folder:
        export(weights, plan.model.architecture, plan.tokenizer, folder)
    logger.info(f"Wrote {plan.options.run.save_path}.")
    if prompt := plan.options.records.system_prompt:
        logger.warning(
            f"The folder does not hold the system prompt that it was trained with. Send it yourself: {prompt!r}"
        )
