"""All the options of one job."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from knover.common.registry import Registry
from knover.config.data_options import BatchOptions, RecordOptions, TokenizerOptions
from knover.config.decoding_options import DecodingOptions, InferenceOptions, RankingOptions, SelfChatOptions
from knover.config.evaluation_options import EvaluationOptions
from knover.config.job_options import (
    BackendOptions,
    FileOptions,
    HeadOptions,
    LoraOptions,
    ModelOptions,
    ParallelOptions,
    PrecisionOptions,
    RunOptions,
)
from knover.config.schema import Spec, as_text, specs_of
from knover.config.server_options import ServerOptions
from knover.config.settings import InlineArchitecture
from knover.config.tool_options import ToolOptions
from knover.config.training_options import LoopOptions, MonitorOptions, SavingOptions, ScheduleOptions, StepOptions
from knover.config.weight_options import WeightOptions


@dataclass(frozen=True)
class Options:
    job: str
    run: RunOptions = field(default_factory=RunOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    heads: HeadOptions = field(default_factory=HeadOptions)
    files: FileOptions = field(default_factory=FileOptions)
    tokenizer: TokenizerOptions = field(default_factory=TokenizerOptions)
    records: RecordOptions = field(default_factory=RecordOptions)
    batches: BatchOptions = field(default_factory=BatchOptions)
    loop: LoopOptions = field(default_factory=LoopOptions)
    step: StepOptions = field(default_factory=StepOptions)
    lora: LoraOptions = field(default_factory=LoraOptions)
    schedule: ScheduleOptions = field(default_factory=ScheduleOptions)
    saving: SavingOptions = field(default_factory=SavingOptions)
    monitor: MonitorOptions = field(default_factory=MonitorOptions)
    evaluation: EvaluationOptions = field(default_factory=EvaluationOptions)
    inference: InferenceOptions = field(default_factory=InferenceOptions)
    decoding: DecodingOptions = field(default_factory=DecodingOptions)
    ranking: RankingOptions = field(default_factory=RankingOptions)
    self_chat: SelfChatOptions = field(default_factory=SelfChatOptions)
    server: ServerOptions = field(default_factory=ServerOptions)
    precision: PrecisionOptions = field(default_factory=PrecisionOptions)
    weights: WeightOptions = field(default_factory=WeightOptions)
    backend: BackendOptions = field(default_factory=BackendOptions)
    parallel: ParallelOptions = field(default_factory=ParallelOptions)
    tools: ToolOptions = field(default_factory=ToolOptions)
    origins: Mapping[str, str] = field(default_factory=dict)
    """For each option that the user set: where."""
    inline_architecture: InlineArchitecture | None = None

    def __getitem__(self, name: str) -> Any:
        return getattr(getattr(self, SPECS[name].group), name)

    def is_a(self, name: str, value: Any) -> bool:
        """Whether an option has this value, or names a user's subclass of it."""
        choices, own = SPECS[name].choices, self[name]
        return bool(
            own == value or (own and isinstance(choices, Registry) and value in choices.facts(own).get("bases", ()))
        )

    def is_given(self, name: str) -> bool:
        return name in self.origins

    def replace(self, **values: Any) -> "Options":
        """A copy with some options changed, by their flat names."""
        groups = {}
        for group in {SPECS[name].group for name in values}:
            changes = {name: value for name, value in values.items() if SPECS[name].group == group}
            groups[group] = dataclasses.replace(getattr(self, group), **changes)
        return dataclasses.replace(self, **groups)

    def underlay(self, values: Mapping[str, Any]) -> "Options":
        """A copy with these values for the options that the user did not set."""
        return self.replace(**{name: value for name, value in values.items() if not self.is_given(name)})

    def recorded(self) -> dict[str, Any]:
        """What a checkpoint remembers."""
        return {name: self[name] for name, spec in SPECS.items() if spec.is_recorded}

    def why_unused(self, name: str) -> str | None:
        """Why an option has no effect on this job, or None if it has one."""
        spec = SPECS[name]
        if self.job not in spec.jobs:
            return f"not used by {self.job}"
        if self.job == "evaluate" and spec.group in ("decoding", "ranking") and not self.evaluation.generation_metrics:
            return "not used with generation_metrics=false"
        for other, wanted in spec.when.items():
            value = self[other]
            values = wanted if isinstance(wanted, tuple) else (wanted,)
            if not (bool(value) if wanted is True else any(self.is_a(other, item) for item in values)):
                return f"not used with {other}={as_text(value)}" if value != "" else f"not used without {other}"
        return None


GROUPS: dict[str, type] = {
    name: kind
    for name, kind in typing.get_type_hints(Options).items()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}
SPECS: dict[str, Spec] = {name: spec for group, kind in GROUPS.items() for name, spec in specs_of(kind, group).items()}
SPECS_BY_ANY_NAME: dict[str, Spec] = {name: spec for spec in SPECS.values() for name in (spec.name, *spec.aliases)}

# What joins the items of an option that YAML or Python gives as a list.
LIST_SEPARATORS = {"valid_file": ",", "output_name": ",", "lora_target_modules": ",", "runs": ",", "persona": " [SEP] "}
LIST_SEPARATORS["lora_modules_to_save"] = ","
LIST_SEPARATORS |= dict.fromkeys(("train_file", "eval_file", "infer_file", "input_file", "overlap_with"), "\n")

# Names from Knover that nothing here acts on. They are accepted, and reported with the reason.
INACTIVE_NAMES: dict[str, str] = {
    name: reason
    for reason, names in {
        "for models and tasks that are not supported yet": (
            "select_top_k max_knowledge_num num_classes do_dense_emb do_kag_training multi_eval "
            "max_topic_len embedding_type"
        ),
        "without effect in Knover too": "use_turn",
    }.items()
    for name in names.split()
}
