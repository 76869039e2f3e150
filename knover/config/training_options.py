"""Options of the training job."""

import re
from dataclasses import dataclass

from knover.config.jobs import TRAIN
from knover.config.schema import option

FROM_THE_DATA = -1
_MONITORED = {"monitor_on": True}
_DESTINATIONS = ("log", "tensorboard", "log,tensorboard", "tensorboard,log", "none")


def parse_layers(text: str) -> list[range]:
    """From "0,2,4-7". Raises ValueError with what was expected."""
    ranges = []
    for part in text.strip("[] ").split(","):
        match = re.fullmatch(r" *([0-9]+)(?: *- *([0-9]+))? *", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"expected layers' numbers from 0, or ranges of them, as in 0,2,4-7. Found {text!r}.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


@dataclass(frozen=True)
class LoopOptions:
    """Training: length and validation"""

    JOBS = TRAIN

    num_epochs: float = option(
        20,
        "Passes over the data, such as 3 or 0.5. 0: as many as max_steps takes, which is also the default with "
        "max_steps.",
        at_least=0,
    )
    max_steps: int = option(0, "Stop after this step. 0: no limit.", at_least=0)
    start_step: int = option(0, "The step counter's first value. Resuming uses the checkpoint's instead.", at_least=0)
    do_eval: bool = option(
        True, "Validate during training. With false, valid_file is not needed and best is not saved."
    )
    val_set_size: float = option(
        0.0,
        "Validate on a part of train_file, in place of valid_file: a share below 1, or a number of records.",
        when={"do_eval": True},
        at_least=0,
    )
    evals_per_epoch: float = option(
        0,
        "Validate this many times in each epoch, in place of validation_steps. 0: off.",
        when={"do_eval": True},
        at_least=0,
    )
    validation_steps_ratio: float = option(
        0.0,
        "Steps between validations, as a share of the whole run, in place of validation_steps. 0: off.",
        when={"do_eval": True, "evals_per_epoch": 0},
        at_least=0,
        at_most=1,
    )
    validation_steps: int = option(
        1000,
        "Steps between validations. 0: off.",
        aliases=("eval_step_interval",),
        when={"do_eval": True, "evals_per_epoch": 0, "validation_steps_ratio": 0},
        at_least=0,
        words={"-1": 0},
    )
    eval_epoch_interval: int = option(
        0, "Epochs between validations. 0: off.", when={"do_eval": True}, at_least=0, words={"-1": 0}
    )
    eval_metric: str = option(
        "-loss",
        "The validation metric that picks the checkpoint named best. A leading minus means that lower is better.",
    )
    early_stopping_patience: int = option(
        0, "Stop after this many validations in a row without a new best. 0: never.", at_least=0
    )


@dataclass(frozen=True)
class StepOptions:
    """Training: the step"""

    JOBS = TRAIN

    optimizer: str = option(
        "AdamW", "With Muon, the layers' matrices use Muon and all other weights use AdamW.", choices=("AdamW", "Muon")
    )
    muon_momentum: float = option(0.95, "Muon's momentum.", when={"optimizer": "Muon"}, at_least=0, below=1)
    beta1: float = option(0.9, "Decay of Adam's first moment.", at_least=0, below=1)
    beta2: float = option(0.999, "Decay of Adam's second moment.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "Adam's epsilon, which is added to its denominator.", above=0)
    weight_decay: float = option(0.0, "Decoupled weight decay. It skips biases and layer norms.", at_least=0)
    dropout: float | None = option(
        None,
        "One dropout rate that replaces all those of the architecture JSON. Checkpoints keep it.",
        at_least=0,
        below=1,
    )
    max_grad_norm: float = option(0.1, "Clip the global gradient norm to this. 0: off.", at_least=0)
    gradient_accumulation_steps: int = option(
        1, "Batches whose gradients are summed into one optimiser step, as if they were one batch.", at_least=1
    )
    use_recompute: bool = option(
        False, "Gradient checkpointing: recompute activations in the backward pass, to save memory."
    )
    checkpointing_every_n_layers: int = option(
        1, "Layers in each recomputed segment.", when={"use_recompute": True}, at_least=1
    )
    recompute_layers: int = option(
        0, "Recompute only this many layers, from the first. 0: all.", when={"use_recompute": True}, at_least=0
    )
    recompute_attention: bool = option(
        False, "In layers that use_recompute does not cover, recompute only the attention."
    )
    activation_offloading: bool = option(
        False,
        "Activations wait for the backward pass in host memory, to save a GPU's. Of a recomputed segment, its input.",
    )
    offload_layers: str = option(
        "",
        "Offload only these layers, counted from 0, as in 0,2,4-7. Unset: all.",
        when={"activation_offloading": True},
    )
    layer_decay: float = option(
        1.0,
        "Layer-wise decay: each layer's learning rate is this times that of the layer above it.",
        when={"layer_scale": (None, True)},
        above=0,
        at_most=1,
    )
    layer_scale: bool | None = option(None, "false switches layer_decay off. true makes its default 0.65.")
    ema_decay: float = option(
        0.0, "Validate and save a moving average of the weights, with this decay. 0: off.", at_least=0, below=1
    )
    ema_alpha: float = option(0.0, "The same moving average, given as 1 - ema_decay. 0: off.", at_least=0, at_most=1)
    train_on_inputs: bool = option(
        False, "Also learn to predict the context. Needs causal context_attention.", when={"task": "DialogGeneration"}
    )
    last_turn_only: bool = option(
        False,
        "A chat model learns only the last reply of each row. Unset, it learns a whole conversation in one pass.",
        when={"tokenizer": "HuggingFaceTokenizer", "task": "DialogGeneration", "train_on_inputs": False},
    )
    max_nonfinite_steps: int = option(
        10, "A step with a non-finite loss or gradient is skipped. Stop after this many in a row.", at_least=1
    )
    check_for_nan_in_loss_and_grad: bool = option(False, "Stop at the first step with a non-finite loss or gradient.")
    use_skip_data_by_global_norm: bool = option(
        False, "Skip a step whose gradient norm is above global_norm_spike_threshold."
    )
    check_for_global_norm: bool = option(
        False,
        "Stop at the first step whose gradient norm is above global_norm_spike_threshold, unless such steps are "
        "skipped.",
    )
    global_norm_spike_threshold: float = option(
        3.0, "A gradient norm above this, before clipping, counts as a spike.", above=0
    )
    global_norm_spike_count_threshold: int = option(
        10, "Stop after this many spikes in a row.", when={"use_skip_data_by_global_norm": True}, at_least=1
    )

    def offloads(self, depth: int) -> bool:
        if not self.activation_offloading:
            return False
        return not self.offload_layers or any(depth in layers for layers in parse_layers(self.offload_layers))

    @property
    def watches_for_spikes(self) -> bool:
        return self.use_skip_data_by_global_norm or self.check_for_global_norm

    @property
    def average_decay(self) -> float:
        return 1 - self.ema_alpha if self.ema_alpha else self.ema_decay


@dataclass(frozen=True)
class ScheduleOptions:
    """Training: the learning rate"""

    JOBS = TRAIN

    learning_rate: float = option(1e-5, "The peak learning rate.", aliases=("lr",), at_least=0)
    lr_scheduler: str = option(
        "noam",
        "The schedule after warm-up. noam falls with the square root of the step, and is constant without warm-up.",
        choices=("noam", "linear", "cosine", "constant"),
    )
    warmup_steps: int = option(0, "Steps over which the learning rate rises linearly to its peak.", at_least=0)
    warmup_ratio: float = option(0.0, "The length of the warm-up as a share of the whole run.", at_least=0, at_most=1)
    warmup_lr_init: float = option(0.0, "The learning rate that the warm-up rises from.", at_least=0)
    max_warmup_steps: int = option(
        0, "The most steps that warmup_ratio may give. 0: no limit.", when={"warmup_ratio": True}, at_least=0
    )
    max_decay_steps: int = option(
        2000,
        "The step where the decay ends, warm-up included. auto or -1: the run's last step, "
        "which is also the default with warmup_ratio.",
        aliases=("total_steps",),
        when={"lr_scheduler": ("linear", "cosine")},
        at_least=1,
        words={"auto": FROM_THE_DATA, "-1": FROM_THE_DATA},
    )
    min_learning_rate: float = option(
        0.0, "The learning rate at the end of the decay.", when={"lr_scheduler": ("linear", "cosine")}, at_least=0
    )


@dataclass(frozen=True)
class SavingOptions:
    """Training: saving and resuming"""

    JOBS = TRAIN

    resume_training: bool = option(
        False, "Continue from the newest intact checkpoint in save_path; start as usual if there is none."
    )
    overwrite_save_path: bool = option(False, "Delete an earlier run's checkpoints from save_path.")
    save_steps: int = option(
        0,
        "Steps between step_N checkpoints. 0: rewrite latest at each validation.",
        aliases=("save_checkpoint_steps",),
        when={"save_checkpoint_seconds": 0, "saves_per_epoch": 0, "save_steps_ratio": 0},
        at_least=0,
    )
    saves_per_epoch: float = option(
        0,
        "Save this many step_N checkpoints in each epoch, in place of save_steps. 0: off.",
        when={"save_checkpoint_seconds": 0},
        at_least=0,
    )
    save_steps_ratio: float = option(
        0.0,
        "Steps between step_N checkpoints, as a share of the whole run, in place of save_steps. 0: off.",
        when={"save_checkpoint_seconds": 0, "saves_per_epoch": 0},
        at_least=0,
        at_most=1,
    )
    save_checkpoint_seconds: float = option(0.0, "Seconds between step_N checkpoints. 0: use save_steps.", at_least=0)
    save_checkpoint: bool = option(True, "Also save the optimiser's state, for resuming. false: weights only.")
    save_network_params: bool = option(False, "true is the same as save_checkpoint=false.")
    keep_checkpoint_max: int = option(0, "Keep only this many of the newest step_N. 0: keep all.", at_least=0)
    keep_checkpoint_per_n_minutes: float = option(
        0.0,
        "Of the checkpoints that keep_checkpoint_max would delete, keep one for every this many minutes.",
        when={"keep_checkpoint_max": True},
        at_least=0,
    )
    async_save: bool = option(False, "Write checkpoints in the background, from a copy in memory.")
    use_checkpoint_health_monitor: bool = option(
        False, "Mark a checkpoint as unhealthy when the embeddings' gradient is too large. Resuming passes over it."
    )
    embedding_local_norm_threshold: float = option(
        1.0,
        "The largest norm of the embeddings' gradient that counts as healthy.",
        when={"use_checkpoint_health_monitor": True},
        above=0,
    )

    @property
    def weights_only(self) -> bool:
        return self.save_network_params or not self.save_checkpoint


@dataclass(frozen=True)
class MonitorOptions:
    """Training: monitoring"""

    JOBS = TRAIN

    log_steps_ratio: float = option(
        0.0,
        "Steps between log lines, as a share of the whole run, in place of log_steps. 0: off.",
        at_least=0,
        at_most=1,
    )
    tensorboard_dir: str = option("", "Folder for TensorBoard events. Unset: none.", is_output_path=True)
    tensorboard_queue_size: int = option(
        10, "Events held before they are written.", when={"tensorboard_dir": True}, at_least=1
    )
    log_loss_scale_to_tensorboard: bool = option(
        False, "Write the loss scale to TensorBoard.", when={"tensorboard_dir": True}
    )
    log_timers_to_tensorboard: bool = option(
        False, "Write speed, memory and time left to TensorBoard.", when={"tensorboard_dir": True}
    )
    log_expert_load_to_tensorboard: bool = option(
        False, "Write each expert's share of the tokens to TensorBoard.", when={"tensorboard_dir": True}
    )
    print_expert_load: bool = option(False, "Log each expert's share of the tokens.")
    monitor_on: bool = option(False, "Log each parameter's gradient, weight and optimiser norms.")
    monitor_target: str = option(
        ".*",
        "Regular expression: watch the parameters whose names contain a match.",
        aliases=("target",),
        when=_MONITORED,
    )
    monitor_invert: bool = option(
        False, "Watch the parameters that monitor_target does not match.", aliases=("invert",), when=_MONITORED
    )
    monitor_step_interval: int = option(
        1, "Steps between logs of the norms.", aliases=("step_interval",), when=_MONITORED, at_least=1
    )
    local_norm_format: str = option(
        "", "Where gradient norms go. Unset: tensorboard if it is on, else log.", when=_MONITORED, choices=_DESTINATIONS
    )
    weight_state_format: str = option(
        "", "Where the weights' norms go, as in local_norm_format.", when=_MONITORED, choices=_DESTINATIONS
    )
    optimizer_state_format: str = option(
        "", "Where the norms of Adam's moments go, as in local_norm_format.", when=_MONITORED, choices=_DESTINATIONS
    )
    print_struct: bool = option(False, "Log every parameter's name and shape before the first step.")
    profile: bool = option(False, "Write a Chrome trace of some steps.")
    profile_start_step: int = option(1, "The first step of the trace.", when={"profile": True}, at_least=1)
    profile_stop_step: int = option(10, "The last step of the trace.", when={"profile": True}, at_least=1)
    profile_output: str = option(
        "", "Folder for the trace. Unset: save_path/profile.", when={"profile": True}, is_output_path=True
    )
