"""A chat model as a GGUF file for llama.cpp, with a Modelfile for Ollama."""

import logging
from dataclasses import dataclass
from pathlib import Path

from knover.commands.exporting import open_for_export
from knover.common.extras import import_extra
from knover.common.writing import new_folder
from knover.config.jobs import CHECKPOINT_JOBS
from knover.config.schema import option
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)

_MODEL_FILE = "model.gguf"
_SYSTEM_PROMPT_FILE = "system_prompt.txt"
_MAX_DEFAULT_CONTEXT = 8192  # Ollama reserves memory for all of num_ctx


@dataclass(frozen=True)
class ExportGgufOptions:
    """Exporting to llama.cpp"""

    gguf_type: str = option(
        "f16",
        "The type of the exported matrices. llama-quantize makes smaller types from f16.",
        choices=("f16", "q8_0", "bf16", "f32"),
        words={"float16": "f16", "bfloat16": "bf16", "float32": "f32"},
    )


def run(plan: Plan) -> None:
    import_extra("gguf", "gguf", "export_gguf")
    from knover.checkpoint.gguf.model import check_exportable, context_length, write_gguf
    from knover.checkpoint.gguf.modelfile import modelfile
    from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer

    weights, layout = open_for_export(plan)
    check_exportable(layout, weights)
    assert isinstance(plan.tokenizer, HuggingFaceTokenizer)
    save_path, system_prompt = Path(plan.options.run.save_path), plan.options.records.system_prompt.strip()
    context = context_length(layout)
    num_ctx = min(context, _MAX_DEFAULT_CONTEXT)
    if layout.config.rope_type == "longrope":  # with a longer context, llama.cpp uses the long factors for every text
        num_ctx = min(num_ctx, layout.config.rope_original_positions)
    with new_folder(save_path) as folder:
        folder.mkdir()
        (folder / "Modelfile").write_bytes(modelfile(_MODEL_FILE, plan.tokenizer, system_prompt, num_ctx).encode())
        if system_prompt:
            (folder / _SYSTEM_PROMPT_FILE).write_bytes(system_prompt.encode())
        gguf_type = plan.options.of(ExportGgufOptions).gguf_type
        write_gguf(folder / _MODEL_FILE, layout, weights, plan.tokenizer, gguf_type, name=save_path.absolute().name)
    logger.info(f"Wrote {save_path / _MODEL_FILE}, and a Modelfile for Ollama beside it.")
    if system_prompt:
        logger.info(f"The Modelfile has the system prompt. For llama.cpp it is in {save_path / _SYSTEM_PROMPT_FILE}.")
    if context < layout.config.max_position_embeddings:
        logger.warning(
            f"llama.cpp has no sliding window for this family, so the file's context is the window: {context:,} tokens."
        )


SPEC = JobSpec(
    name="export_gguf",
    summary="Write a chat model (init_params) for llama.cpp and Ollama, into a folder (save_path).",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=CHECKPOINT_JOBS,
    options=(ExportGgufOptions,),
    also_takes=("save_path", "load_in_8bit", "load_in_4bit", "system_prompt"),
    writes_new_folder=True,
)
