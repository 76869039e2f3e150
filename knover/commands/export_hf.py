"""A checkpoint as a Hugging Face folder."""

import logging
from pathlib import Path

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.hugging_face.export import export
from knover.common.writing import new_folder
from knover.config.jobs import CHECKPOINT_JOBS
from knover.planning.job_spec import JobSpec, Needs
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


SPEC = JobSpec(
    name="export_hf",
    summary="Write a Llama-family or GPT-2 checkpoint (init_params) as a Hugging Face folder (save_path).",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=CHECKPOINT_JOBS,
    also_takes=("save_path", "load_in_8bit", "load_in_4bit"),
    writes_new_folder=True,
)
