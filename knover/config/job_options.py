"""Options that say which job runs, on which model, and where."""

from dataclasses import dataclass

from knover.common.registry import MODELS, TASKS
from knover.config.jobs import (
    CHECKPOINT_JOBS,
    EVALUATE,
    EVERY_JOB,
    FILE_JOBS,
    INFER,
    LIVE_JOBS,
    MODEL_JOBS,
    RANK_JOBS,
    REPLY_JOBS,
    RUN_MODES,
    SCORED_JOBS,
    TRAIN,
)
from knover.config.schema import FALSE_WORDS, TRUE_WORDS, option

_WITH_LORA = {"lora_rank": True}


@dataclass(frozen=True)
class RunOptions:
    """The run"""

    JOBS = MODEL_JOBS

    save_path: str = option(
        "output",
        "Folder for checkpoints, metrics and outputs.",
        jobs=FILE_JOBS,
        is_output_path=True,
    )
    log_dir: str = option("", "Folder for each rank's log, workerlog.N.", is_output_path=True)
    log_steps: int = option(100, "Steps between log lines.", jobs=FILE_JOBS, when={"log_steps_ratio": 0}, at_least=1)
    random_seed: int = option(
        11,
        "Seeds initialisation, dropout, data order, negatives and masking.",
        jobs=SCORED_JOBS,
        aliases=("seed",),
    )
    debug: bool = option(
        False, "Log the tokens of the first batch, and in a chat each context with its candidate replies."
    )
    yaml_config: str = option(
        "", "A YAML file of options: ours, MindSpore Transformers' or Axolotl's.", jobs=EVERY_JOB, is_input_path=True
    )
    run_mode: str = option(
        "",
        "The job, for a YAML file or a conf without a job_script. Unset: train.",
        jobs=EVERY_JOB,
        choices=RUN_MODES,
        words={"finetune": "train", "eval": "evaluate", "predict": "infer", "chat": "interact", "serve": "run_server"},
    )
    plugins: str = option(
        "",
        "Comma-separated modules or .py files that register your own model, task or tokenizer.",
        jobs=EVERY_JOB,
    )
    dry_run: bool = option(
        False,
        "Print each option and its origin, the model's size and its memory, and run nothing.",
        jobs=EVERY_JOB,
    )
    inspect_data: bool = option(
        False, "Describe the job's data as the model would see it, and run nothing.", jobs=FILE_JOBS
    )


@dataclass(frozen=True)
class ModelOptions:
    """The model"""

    JOBS = MODEL_JOBS

    model: str = option("", "The model class.", choices=MODELS, required=True, is_recorded=True)
    task: str = option("", "What the model is trained and used for. Unset: the model's usual task.", choices=TASKS)
    config_path: str = option("", "The architecture JSON.", required=True, is_input_path=True)
    init_params: str = option(
        "",
        "Weights to start from: a checkpoint of ours, Knover's or PaddleNLP's, a Hugging Face folder, or a name on the "
        "hub, as owner/name[@revision]. All but Knover's also supply the model, the architecture and the tokenizer.",
        jobs=CHECKPOINT_JOBS,
        aliases=("init_pretraining_params", "param_path"),
        is_input_path=True,
    )
    init_checkpoint: str = option(
        "",
        "Checkpoint to continue training from, ours or Knover's. Other jobs use its weights. "
        "init_params wins if both are set.",
        is_input_path=True,
    )
    weight_sharing: bool = option(
        True, "Tie the output layer to the token embeddings.", is_recorded=True, is_in_json=True
    )
    context_attention: str = option(
        "bidirectional",
        "Whether a context token also sees the tokens after it. A new model with train_on_inputs gets causal.",
        choices=("bidirectional", "causal"),
        when={"task": "DialogGeneration"},
        is_recorded=True,
        is_in_json=True,
    )


@dataclass(frozen=True)
class LoraOptions:
    """LoRA"""

    JOBS = TRAIN

    lora_rank: int = option(
        0,
        "Train adapters of this rank on the frozen weights of init_params. 0: train everything.",
        aliases=("lora_r",),
        at_least=0,
        is_recorded=True,
    )
    lora_alpha: float = option(
        16.0, "An adapter's output is scaled by lora_alpha / lora_rank.", when=_WITH_LORA, above=0, is_recorded=True
    )
    lora_dropout: float = option(
        0.0, "Dropout on an adapter's input.", when=_WITH_LORA, at_least=0, below=1, is_recorded=True
    )
    lora_target_modules: str = option(
        "all",
        "The layers' matrices to adapt: all, or a comma-separated choice of query, key, value, output, gate, up and "
        "down. Latent attention has query_down, kv_down and kv_up in place of key and value. Hugging Face's names, "
        "such as q_proj, work too.",
        when=_WITH_LORA,
        is_recorded=True,
    )
    lora_modules_to_save: str = option(
        "",
        "Parts of the base to train whole beside the adapters: a comma-separated choice of embed_tokens, lm_head and "
        "norm (all the norms).",
        when=_WITH_LORA,
    )
    lora_base: str = option(
        "",
        "Where the base of a LoRA checkpoint is now, if it has moved.",
        jobs=CHECKPOINT_JOBS,
        is_input_path=True,
    )


@dataclass(frozen=True)
class FileOptions:
    """Input and output files"""

    train_file: str = option("", "Training data.", jobs=TRAIN, required=True)
    valid_file: str = option(
        "",
        "Validation data, as comma-separated [tag:]path. The set tagged valid, the default tag, picks best.",
        jobs=TRAIN,
        when={"do_eval": True, "val_set_size": 0},
        required=True,
    )
    eval_file: str = option("", "Evaluation data.", jobs=EVALUATE, required=True)
    infer_file: str = option("", "Inference data.", jobs=INFER, required=True)
    output_name: str = option(
        "",
        "Comma-separated fields of inference_output.txt. Unset: response; score for NSPModel; label for Classifier; "
        "lm_loss with do_generation=false.",
        jobs=INFER,
    )
    save_name: str = option(
        "",
        "For an output_name that is one vector: a .npy file in save_path, written in place of inference_output.txt.",
        jobs=INFER,
    )
    input_file: str = option("", "The data to read.", required=True)
    output_file: str = option(
        "", "The file to write; compressed if it ends in .gz.", required=True, is_output_path=True
    )

    @property
    def output_names(self) -> list[str]:
        return [name.strip() for name in self.output_name.split(",")]


@dataclass(frozen=True)
class PrecisionOptions:
    """Precision"""

    JOBS = FILE_JOBS | LIVE_JOBS

    use_amp: bool = option(
        False, "Mixed precision in float16 on a GPU. A CPU stays in float32.", conf_defaults={"train": True}
    )
    bf16: str = option(
        "",
        "Mixed precision in bfloat16. true is refused where the device lacks it, and works on a CPU with AVX-512 BF16. "
        "auto falls back to float16, then to float32, which it also takes on any CPU.",
        choices=("auto", "true", "false"),
        words={"auto": "auto"} | dict.fromkeys(TRUE_WORDS, "true") | dict.fromkeys(FALSE_WORDS, "false"),
    )
    fp16: bool | None = option(
        None, "Mixed precision in float16, with loss scaling. true is refused on a CPU; false overrides use_amp."
    )
    tf32: bool | None = option(None, "TensorFloat-32 products on Ampere and later GPUs. Unset: Paddle's default.")
    deterministic: bool = option(
        False,
        "On a GPU, use Paddle's slower kernels that sum gradients in a fixed order, so that a run repeats exactly. "
        "A CPU always does. docs/gpus.md has the exceptions.",
        jobs=TRAIN,
    )
    amp_level: str = option("O1", "Knover's level of mixed precision. O2 runs as O1.", choices=("O1", "O2"))
    use_dynamic_loss_scaling: bool = option(True, "Adapt the float16 loss scale.", jobs=TRAIN)
    amp_loss_scaling: float = option(
        32768.0, "The first float16 loss scale.", jobs=TRAIN, aliases=("loss_scale_value",), above=0
    )
    incr_every_n_steps: int = option(
        1000, "Double the loss scale after this many steps without an overflow.", jobs=TRAIN, at_least=1
    )
    decr_every_n_nan_or_inf: int = option(
        2, "Halve the loss scale after this many overflows in a row.", jobs=TRAIN, at_least=1
    )


@dataclass(frozen=True)
class BackendOptions:
    """The back end"""

    JOBS = EVALUATE | REPLY_JOBS

    backend: str = option(
        "auto",
        "What runs the model. auto is the faster one: on a CPU, ONNX Runtime for replies and narrow rerankers.",
        choices=("auto", "paddle", "onnx"),
    )
    quantization: str = option(
        "none",
        "Weights in 8 or 4 bits, with ONNX Runtime on the CPU: faster and smaller, and not quite the same replies.",
        choices=("none", "int8", "int4"),
    )


@dataclass(frozen=True)
class ParallelOptions:
    """Parallelism"""

    JOBS = RANK_JOBS

    is_distributed: bool = option(False, "Start a rank for each visible GPU. scripts/distributed sets it.")
    nproc_per_node: int = option(
        0,
        "Ranks on this machine. On a CPU they share the cores. 0: one, or with is_distributed one for each GPU.",
        aliases=("cards",),
        at_least=0,
    )
    nnodes: int = option(1, "The number of machines. Start the same job on each.", at_least=1)
    node_rank: int = option(0, "This machine's number, from 0.", at_least=0)
    master: str = option("", "host:port on machine 0, which the other machines connect to.")
    distributed_args: str = option("", "Flags for paddle.distributed.launch, which then starts the ranks.")
    max_restarts: int = option(
        0,
        "How many times to restart after a rank dies, from the last checkpoint or output row.",
        jobs=FILE_JOBS,
        at_least=0,
    )
    dp_degree: int = option(0, "Data-parallel replicas. 0: all the ranks that the other degrees leave.", at_least=0)
    use_sharding: bool = option(
        False, "Training and evaluation: enable sharding_degree. Other jobs: split the model over all the ranks."
    )
    sharding_degree: int = option(
        0,
        "Data-parallel ranks that shard the optimiser's state (ZeRO-1), or in evaluation the weights. "
        "0: all the ranks that the other degrees leave.",
        when={"use_sharding": True},
        at_least=0,
    )
    shard_weights: bool = option(
        False,
        "Also shard the layers' weights and gradients, as ZeRO-3 and FSDP do. Implies use_recompute.",
        jobs=TRAIN,
        when={"use_sharding": True},
    )
    mp_degree: int = option(
        0,
        "Tensor-parallel ranks, which split each layer's heads and MLP. 0: one, unless use_sharding splits the model.",
        at_least=0,
    )
    pp_degree: int = option(
        1,
        "Training: pipeline stages, each with some of the layers. "
        "A step's gradient_accumulation_steps batches are the micro-batches.",
        at_least=1,
    )
    layers_per_stage: str = option(
        "",
        "With pp_degree, each stage's number of layers, such as 7,9,9,7, or its difference from an even share, "
        "such as -1,+1,+1,-1. Empty: as even as can be.",
        jobs=TRAIN,
    )
    cp_degree: int = option(
        1, "Training and evaluation: context-parallel ranks, which divide each batch's tokens.", at_least=1
    )
    ep_degree: int = option(
        1,
        "How many of the data-parallel ranks divide a mixture's experts between them. It adds no ranks.",
        jobs=SCORED_JOBS,
        at_least=1,
    )
