"""A LoRA checkpoint and its base, as one ordinary checkpoint."""

import logging
import time
from pathlib import Path

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.native import Snapshot, write_snapshot
from knover.common.errors import UserError
from knover.common.writing import new_folder
from knover.config.jobs import CHECKPOINT_JOBS
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    checkpoint = plan.start.checkpoint
    if not isinstance(checkpoint, AdapterCheckpoint):
        raise UserError(f"init_params: {checkpoint} has no LoRA adapters, so there is nothing to merge.")
    merged = checkpoint.merged(plan.options.weights.quantization)
    merged.verify(for_resuming=False)
    snapshot = Snapshot(
        plan.options.replace(lora_rank=0).recorded(),
        plan.model.architecture.to_json(),
        plan.tokenizer.files,
        {name: merged.weight(name) for name in merged.shapes},
        step=checkpoint.trained.step,
        saved_at=time.time(),
    )
    with new_folder(Path(plan.options.run.save_path)) as folder:
        write_snapshot(snapshot, folder)
    logger.info(f"Wrote {plan.options.run.save_path}, which no longer needs {checkpoint.base}.")


SPEC = JobSpec(
    name="merge_lora",
    summary="Merge a LoRA checkpoint (init_params) and its base into an ordinary checkpoint (save_path).",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=CHECKPOINT_JOBS,
    also_takes=("save_path", "load_in_8bit", "load_in_4bit"),
    writes_new_folder=True,
)
