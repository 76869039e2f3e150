"""A checkpoint as a folder that transformers loads."""

import logging
from dataclasses import dataclass
from pathlib import Path

from knover.checkpoint.hugging_face.export import write_model
from knover.checkpoint.hugging_face.sentence_transformers import write_embedding_options
from knover.checkpoint.hugging_face.tensor_files import plan_shards
from knover.commands.exporting import open_for_export, warn_of_system_prompt
from knover.common.errors import Findings, excerpt
from knover.common.writing import new_folder
from knover.config.embedding_options import EmbeddingOptions
from knover.config.jobs import CHECKPOINT_JOBS
from knover.config.options import Options
from knover.config.schema import option
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportHfOptions:
    """Exporting to transformers"""

    export_dtype: str = option(
        "float32",
        "The type of the exported weights.",
        choices=("float32", "bfloat16", "float16"),
        words={"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"},
    )
    max_shard_size: str = option("5GB", "The weights are split into files of at most this size, in KB, MB or GB.")


def run(plan: Plan) -> None:
    options = plan.options.of(ExportHfOptions)
    weights, layout = open_for_export(plan)
    with new_folder(Path(plan.options.run.save_path)) as folder:
        write_model(folder, layout, weights, plan.tokenizer, options.export_dtype, options.max_shard_size)
        reader = layout.family.class_name()
        if plan.options.is_a("model", "SentenceEncoder"):
            write_embedding_options(folder, plan.options.of(EmbeddingOptions), layout.config)
            reader = "sentence-transformers"
    logger.info(f"Wrote {plan.options.run.save_path}, for {reader}.")
    warn_of_system_prompt(plan)


def _check(options: Options, findings: Findings) -> None:
    size = options.of(ExportHfOptions).max_shard_size
    try:
        plan_shards({}, size)
    except (ValueError, OverflowError):
        findings.problems.append(f"max_shard_size: expected a size such as 500MB or 5GB, found {excerpt(size)}.")


SPEC = JobSpec(
    name="export_hf",
    summary="Write a checkpoint (init_params) as a folder for transformers (save_path), with any adapters merged.",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=CHECKPOINT_JOBS,
    options=(ExportHfOptions,),
    also_takes=("save_path", "load_in_8bit", "load_in_4bit"),
    check=_check,
    writes_new_folder=True,
)
