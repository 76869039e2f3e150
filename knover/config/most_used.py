"""The options that most users need. The help and the reference show them before the rest."""

from knover.config.jobs import MODEL_JOBS, Job
from knover.config.options import SPECS
from knover.config.schema import Spec

MOST_USED = {
    "The model and the data": (
        *("init_params", "system_prompt", "documents", "train_file", "valid_file", "val_set_size"),
        *("eval_file", "infer_file", "save_path", "max_src_len", "max_tgt_len"),
    ),
    "Training": (
        *("task", "lora_rank", "learning_rate", "num_epochs", "max_steps", "batch_size"),
        *("gradient_accumulation_steps", "bf16", "load_in_4bit", "use_recompute", "resume_training"),
    ),
    "Replies": (
        *("temperature", "topk", "max_dec_len", "repetition_penalty", "num_samples"),
        *("nsp_init_params", "ranking_score", "quantization", "generation_metrics", "output_name"),
    ),
    "The server": ("host", "port", "api_key", "feedback_file"),
    "Checking a job before it runs": ("dry_run", "inspect_data"),
}


def most_used_by(job: Job) -> list[Spec]:
    """A tool has few options, so none of them is set apart."""
    if not job.does(MODEL_JOBS):
        return []
    specs = [SPECS[name] for names in MOST_USED.values() for name in names]
    return [spec for spec in specs if spec.applies_to(job)]
