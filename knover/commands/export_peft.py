"""A LoRA checkpoint's adapters as a folder that peft loads."""

import logging
from pathlib import Path

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.checkpoint.hugging_face.peft_export import write_adapters
from knover.commands.exporting import open_for_export, warn_of_system_prompt
from knover.common.errors import UserError
from knover.common.writing import new_folder
from knover.config.jobs import CHECKPOINT_JOBS
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    checkpoint = plan.start.checkpoint
    if not isinstance(checkpoint, AdapterCheckpoint):
        raise UserError(f"init_params: {checkpoint} has no LoRA adapters. export_hf writes a whole model.")
    merged, layout = open_for_export(plan)
    with new_folder(Path(plan.options.run.save_path)) as folder:
        write_adapters(folder, checkpoint, merged, layout, plan.tokenizer)
    logger.info(f"Wrote {plan.options.run.save_path}, adapters for {checkpoint.base}.")
    if not isinstance(checkpoint.base, HuggingFaceFolder):
        logger.warning(
            f"transformers cannot load {checkpoint.base}. Convert it with export_hf, and use that as the base."
        )
    if checkpoint.has_added_tokens:
        rows = layout.config.vocab_size
        logger.warning(f"Tokens were added. Call resize_token_embeddings({rows}) on the base before peft loads these.")
    warn_of_system_prompt(plan)


SPEC = JobSpec(
    name="export_peft",
    summary="Write the adapters of a LoRA checkpoint (init_params) as a folder for peft (save_path).",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=CHECKPOINT_JOBS,
    also_takes=("save_path",),
    writes_new_folder=True,
)
