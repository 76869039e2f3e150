"""What a model and a task tell planning about themselves. No spec may import Paddle."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from knover.checkpoint.base import Checkpoint
from knover.common.errors import Findings
from knover.common.registry import Entry
from knover.config.data_options import RecordOptions
from knover.config.jobs import Job
from knover.config.model_config import ModelConfig
from knover.config.options import Options, declare_options
from knover.data.builders.base import RecordBuilder
from knover.data.builders.choice import make_builder
from knover.data.dialogue import Dialogue
from knover.data.tokenizers.base import Tokenizer

BuilderFactory = Callable[[Tokenizer, RecordOptions], RecordBuilder]


@dataclass(frozen=True)
class Metric:
    """A figure of training and validation, which eval_metric may name."""

    name: str
    better: Literal["lower", "higher"] | None = None
    when: Mapping[str, Any] = field(default_factory=dict)
    """The option values with which it is reported, in the form of an option's `when`."""


@dataclass(frozen=True, kw_only=True)
class _Spec(Entry):
    options: type | None = None
    """A dataclass with its own options."""
    metrics: tuple[Metric, ...] = ()

    def __post_init__(self) -> None:
        if self.options:
            declare_options(self.options)

    def with_details(self, details: Mapping[str, Any]) -> Entry:
        details = dict(details)
        if isinstance(details.get("metrics"), Mapping):  # each name, with the option that switches it on or ""
            switches = details["metrics"].items()
            details["metrics"] = tuple(Metric(name, when={switch: True} if switch else {}) for name, switch in switches)
        return super().with_details(details)


@dataclass(frozen=True, kw_only=True)
class ModelSpec(_Spec):
    task: str
    record_styles: tuple[str, ...]
    """The kinds of input that it can take. See `Tokenizer.record_style`."""
    needs_keys: tuple[str, ...] = ()
    """Architecture keys that must not be 0."""
    needs_mask: bool | str = False
    """Whether the tokenizer must have [MASK], or the option that decides it."""
    onnx_work: tuple[str, ...] = ()
    """What ONNX Runtime can do for it, out of `generate`, `score` and `evaluate`."""
    outline: str = ""
    """Where its ModelOutline is, as `module:name`. Without one, a job on ONNX Runtime imports Paddle to declare it."""
    training_heads: tuple[str, ...] = ()
    """Options that add a head which only the loss uses. Jobs without a loss switch them off."""
    own_weight: str = ""
    """A weight that marks a checkpoint as this model's, where the checkpoint does not name its model."""
    trained_beside_lora: tuple[str, ...] = ()
    """The prefixes of the heads that LoRA does not freeze."""
    is_reranker: bool = False
    has_encoder: bool = False
    """Its task has an `own_encoder`, which can search documents."""
    encoder_task: str = ""
    """The task to load it for as embedding_model, if that needs less of the model than its usual one."""
    is_one_pass: bool = False
    """It runs the transformer once, and applies its own weights only to the result. A pipeline needs that."""

    def inherited(self) -> Entry:
        """The ONNX graph and the pipeline know nothing of what a subclass changes."""
        return dataclasses.replace(self, onnx_work=(), outline="", is_one_pass=False)

    def derive_options(self, evidence: "Evidence") -> dict[str, Any]:
        """Values for options that the user has not set."""
        return {}

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        """Add whatever is wrong with the model's options to `findings`."""

    def uses_mask(self, options: Options) -> bool:
        return bool(options[self.needs_mask] if isinstance(self.needs_mask, str) else self.needs_mask)

    def is_trained_in(self, checkpoint: Checkpoint) -> bool:
        return self.own_weight in checkpoint.shapes

    def weights_from(self, checkpoint: Checkpoint, options: Options) -> Checkpoint:
        """What the model is filled from, if it is only a part of the job's checkpoint or also takes from another."""
        return checkpoint


class Evidence(NamedTuple):
    """What a task may work out its defaults from."""

    job: Job
    values: Mapping[str, Any]
    """Each option's value so far."""
    chosen: Mapping[str, Any]
    """Those of them that the user or the architecture JSON sets."""
    checkpoint: Checkpoint | None
    resumes: bool
    """The job continues the run that saved the checkpoint, and does not start a new stage from it."""
    training_rows: Callable[[], Iterator[Dialogue]]

    @property
    def is_chat_model(self) -> bool:
        """Whether the model is a pretrained decoder, which is fed through a chat template."""
        return bool(self.values["tokenizer"] == "HuggingFaceTokenizer" and self.values["context_attention"] == "causal")


@dataclass(frozen=True, kw_only=True)
class TaskSpec(_Spec):
    """A task that needs more than these fields derives from this class, and overrides its methods."""

    scored_fields: tuple[str, ...] = ()
    """What `predict` returns, unless it generates. The first is the default of output_name."""
    generated_fields: tuple[str, ...] = ()
    """What `predict` returns when it generates. A task that cannot write replies has none."""
    vector_fields: tuple[str, ...] = ()
    """Those of the fields that are lists of numbers, which save_name can write as an array."""
    model_parts: Mapping[str, str] = field(default_factory=dict)
    """For a task that runs only a part of a model: the part's registered name, by the model's."""
    columns: tuple[str, ...] = ()
    """Columns beyond src, tgt and knowledge. Their text reaches the task as `Dialogue.fields`."""
    uses_labels: bool = False
    """A label column of 0 and 1 marks wrong and right replies."""
    has_replies: bool = True
    """If not, all the turns of a row are its context."""
    reads_knowledge: bool = True
    """With documents, each row gets its passages as knowledge."""
    needs_preferences: str = ""
    """For a task that learns from rated replies only: a sentence that tells the user what its data must have."""
    drops_metrics: tuple[str, ...] = ()
    """Those of the model's metrics that this task does not report."""
    imports_paddle: bool = False
    """Its module does, so that even a job on ONNX Runtime has to start Paddle."""

    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        """Values for options that the user has not set."""
        return {"output_name": self.scored_fields[0]} if self.scored_fields else {}

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        """Add whatever is wrong with the task's options to `findings`."""

    def reference_checkpoint(self, options: Options, checkpoint: Checkpoint | None) -> Checkpoint | None:
        """The weights of a second, frozen model, if the task needs one. It gets that as `Task.reference`."""
        return None

    def generates(self, options: Options) -> bool:
        """Whether the job writes replies in place of reading them."""
        return False

    def reads_replies(self, options: Options) -> bool:
        """Whether every row must have a reply."""
        return not self.generates(options)

    def decodes(self, options: Options) -> bool:
        """Whether the job writes replies at all. An evaluation may write some beside scoring the given ones."""
        return False

    def output_fields(self, options: Options) -> list[str]:
        fields = [*(self.generated_fields if self.generates(options) else self.scored_fields), "data_id"]
        return [*fields, "sources"] if options.retrieval.documents else fields

    def needed_columns(self, options: Options) -> set[str]:
        return {"tgt"}

    def make_builder(self, tokenizer: Tokenizer, options: RecordOptions) -> RecordBuilder:
        """What turns a dialogue into token ids."""
        return make_builder(tokenizer, options)

    def builder_factory(self, options: Options) -> BuilderFactory:
        """`make_builder`, unless the task's builder also depends on options of its own."""
        return self.make_builder

    def label_reader(self, options: Options) -> Callable[[Dialogue], int | None]:
        """What gives an example its label. The function may raise RowError."""
        return lambda dialogue: dialogue.label
