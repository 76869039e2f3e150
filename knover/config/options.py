"""All the options of one job."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from knover.common.errors import UserError
from knover.common.registry import Registry
from knover.config.data_options import BatchOptions, RecordOptions, TokenizerOptions
from knover.config.decoding_options import DecodingOptions, RankingOptions
from knover.config.document_options import DocumentOptions
from knover.config.evaluation_options import EvaluationOptions
from knover.config.job_options import (
    BackendOptions,
    FileOptions,
    LoraOptions,
    ModelOptions,
    ParallelOptions,
    PrecisionOptions,
    RunOptions,
)
from knover.config.jobs import EVALUATE, Job
from knover.config.schema import Spec, as_text, specs_of
from knover.config.settings import InlineArchitecture
from knover.config.training_options import LoopOptions, MonitorOptions, SavingOptions, ScheduleOptions, StepOptions
from knover.config.weight_options import WeightOptions

Group = TypeVar("Group")


@dataclass(frozen=True)
class Options:
    """The groups that many jobs share are attributes. `of` gives a group that a job, model or task declares."""

    job: Job
    run: RunOptions = field(default_factory=RunOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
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
    decoding: DecodingOptions = field(default_factory=DecodingOptions)
    ranking: RankingOptions = field(default_factory=RankingOptions)
    retrieval: DocumentOptions = field(default_factory=DocumentOptions)
    precision: PrecisionOptions = field(default_factory=PrecisionOptions)
    weights: WeightOptions = field(default_factory=WeightOptions)
    backend: BackendOptions = field(default_factory=BackendOptions)
    parallel: ParallelOptions = field(default_factory=ParallelOptions)
    declared_groups: Mapping[type, Any] = field(default_factory=dict)
    origins: Mapping[str, str] = field(default_factory=dict)
    """Where the user set each option that they did set."""
    inline_architecture: InlineArchitecture | None = None

    def of(self, group: type[Group]) -> Group:
        if group in _ATTRIBUTES:
            values: Group = getattr(self, _ATTRIBUTES[group])
            return values
        return self.declared_groups.get(group) or group()

    def __getitem__(self, name: str) -> Any:
        return getattr(self.of(SPECS[name].owner), name)

    def is_a(self, name: str, value: Any) -> bool:
        """Whether an option has this value, or names a plugin's subclass of it."""
        choices, own = SPECS[name].choices, self[name]
        if own and isinstance(choices, Registry) and value in choices[own].bases:
            return True
        return bool(own == value)

    def is_given(self, name: str) -> bool:
        return name in self.origins

    def replace(self, **values: Any) -> "Options":
        """A copy with some options changed, by their flat names."""
        attributes, declared = {}, dict(self.declared_groups)
        for group in {SPECS[name].owner for name in values}:
            changes = {name: value for name, value in values.items() if SPECS[name].owner is group}
            changed: Any = dataclasses.replace(self.of(group), **changes)
            if group in _ATTRIBUTES:
                attributes[_ATTRIBUTES[group]] = changed
            else:
                declared[group] = changed
        return dataclasses.replace(self, declared_groups=declared, **attributes)

    def recorded(self) -> dict[str, Any]:
        """What a checkpoint remembers. It leaves out the untouched options of other models and tasks."""
        recorded = {}
        for name, spec in SPECS.items():
            is_foreign = spec.owner not in _ATTRIBUTES and self.why_unmet(spec.when) and self[name] == spec.default
            if spec.is_recorded and not is_foreign and (name != "template_date" or self[name]):
                recorded[name] = self[name]
        return recorded

    def why_unused(self, name: str) -> str | None:
        """Why an option has no effect on this job, or None if it has one."""
        spec = SPECS[name]
        if not spec.applies_to(self.job):
            return f"not used by {self.job.name}"
        if self.job.does(EVALUATE):
            return self.why_unmet({**spec.when_evaluating, **spec.when})
        return self.why_unmet(spec.when)

    def why_unmet(self, conditions: Mapping[str, Any]) -> str | None:
        """Names the first of the conditions that does not hold. They have the form of `Spec.when`."""
        for name, wanted in conditions.items():
            value = self[name]
            if wanted is True:
                holds = bool(value)
            else:
                alternatives = wanted if isinstance(wanted, tuple) else (wanted,)
                holds = any(self.is_a(name, alternative) for alternative in alternatives)
            if not holds:
                return f"not used without {name}" if value == "" else f"not used with {name}={as_text(value)}"
        return None


GROUPS: list[type] = []
SPECS: dict[str, Spec] = {}
SPECS_BY_ANY_NAME: dict[str, Spec] = {}


def declare_options(group: type) -> None:
    """Make the options of a dataclass known as conf variables, flags and YAML keys."""
    if group in GROUPS:
        return
    specs = specs_of(group)
    by_any_name = {name: spec for spec in specs.values() for name in (spec.name, *spec.aliases)}
    if taken := [name for name in by_any_name if name in SPECS_BY_ANY_NAME]:
        raise UserError(f"{group.__module__} declares the option {taken[0]}, which is taken. Choose another name.")
    GROUPS.append(group)
    SPECS.update(specs)
    SPECS_BY_ANY_NAME.update(by_any_name)


_ATTRIBUTES: dict[type, str] = {
    kind: name
    for name, kind in typing.get_type_hints(Options).items()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind is not Job
}
for _group in _ATTRIBUTES:
    declare_options(_group)

# What joins the items of an option that YAML or Python gives as a list.
LIST_SEPARATORS = {"valid_file": ",", "output_name": ",", "lora_target_modules": ",", "runs": ",", "persona": " [SEP] "}
LIST_SEPARATORS |= {"lora_modules_to_save": ",", "added_tokens": "\n", "eot_tokens": "\n"}
LIST_SEPARATORS |= dict.fromkeys(("train_file", "eval_file", "infer_file", "input_file", "overlap_with"), "\n")

# Names from Knover that nothing here acts on. They are accepted, and reported with the reason.
INACTIVE_NAMES: dict[str, str] = {
    name: reason
    for reason, names in {
        "without effect in Knover too": "use_turn multi_eval",
    }.items()
    for name in names.split()
}
