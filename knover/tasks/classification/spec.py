"""What planning knows of Classification and its model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from knover.checkpoint.base import Checkpoint
from knover.common.errors import Findings, UserError, counted, excerpt, some_of
from knover.config.data_options import RecordOptions
from knover.config.jobs import SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.data.builders.base import RecordBuilder
from knover.data.dialogue import Dialogue
from knover.data.tokenizers.base import Tokenizer
from knover.tasks.classification import labels
from knover.tasks.classification.options import ClassifierOptions
from knover.tasks.classification.records import ClassifierBuilder
from knover.tasks.spec import Evidence, Metric, ModelSpec, TaskSpec

_HEAD = "cls_head.weight"  # [hidden_size, num_classes]


@dataclass(frozen=True, kw_only=True)
class ClassificationSpec(TaskSpec):
    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        derived = super().derive_options(evidence, findings)
        if "label_names" in evidence.chosen:
            names = labels.split_names(evidence.chosen["label_names"])
            if names:
                return derived | {"num_classes": len(names)}
        stored = _stored_classes(evidence.checkpoint)
        if stored:
            derived["num_classes"] = stored
        if evidence.job.does(TRAIN):
            derived |= _classes_in_training_file(evidence, stored, findings)
        return derived

    def check(
        self, options: Options, checkpoint: Checkpoint | None, config: ModelConfig | None, findings: Findings
    ) -> None:
        own = options.of(ClassifierOptions)
        names = labels.split_names(own.label_names)
        if names and (len(names) < 2 or "" in names or len(set(names)) < len(names)):
            findings.problems.append(
                f"label_names must have at least two names, each once, but it is {excerpt(own.label_names)}."
            )
        elif names and len(names) != own.num_classes:
            findings.problems.append(
                f"num_classes is {own.num_classes}, but the data has {counted(len(names), 'label')}: {some_of(names)}. "
                "Remove num_classes from the conf and the architecture JSON, or list all the labels in label_names."
            )
        elif checkpoint and not options.job.does(TRAIN):
            _check_against_head(own, checkpoint, findings)
        if options.batches.data_format == "numerical" and options.job.does(SCORED_JOBS):
            findings.problems.append(
                "Numerical data has no labels, so a Classifier reads it only in inference. Use raw or tokenized data."
            )

    def needed_columns(self, options: Options) -> set[str]:
        return {"src", "label"} if options.job.does(SCORED_JOBS) else set()

    def make_builder(self, tokenizer: Tokenizer, options: RecordOptions) -> RecordBuilder:
        if tokenizer.record_style == "knover":
            return ClassifierBuilder(tokenizer, options)
        return super().make_builder(tokenizer, options)

    def label_reader(self, options: Options) -> Callable[[Dialogue], int | None]:
        if not options.job.does(SCORED_JOBS):
            return lambda dialogue: None
        own = options.of(ClassifierOptions)
        known = labels.Labels(own.num_classes, own.label_names)
        return lambda dialogue: known.index(_label_text(dialogue))


def _label_text(dialogue: Dialogue) -> str:
    return dialogue.fields.get("label", "")


def _stored_classes(checkpoint: Checkpoint | None) -> int | None:
    """The number of classes of a checkpoint's head, if it has one."""
    if checkpoint and _HEAD in checkpoint.shapes:
        return checkpoint.shapes[_HEAD][-1]
    return None


def _classes_in_training_file(evidence: Evidence, stored: int | None, findings: Findings) -> dict[str, Any]:
    """The values of num_classes and label_names that fit train_file. Empty if those that are known fit already."""
    texts: Iterator[str] = filter(None, (labels.normalize(_label_text(row)) for row in evidence.training_rows()))
    first = next(texts, None)
    if first is None:  # the checks of the file say what is wrong with it
        return {}
    if "num_classes" in evidence.chosen and labels.as_index(first) is not None:  # as in Knover: no need to read on
        keeps_names = evidence.chosen["num_classes"] == stored
        return {} if keeps_names else {"label_names": ""}

    counts = labels.count_labels(chain([first], texts))
    if stored:
        known = labels.Labels(stored, evidence.values["label_names"])
        new = [label for label in counts if known.find(label) is None]
        if not new:
            return {}
        findings.warnings.append(
            f"train_file has labels that {evidence.checkpoint} lacks: {some_of(new)}. The model will have only the "
            "labels of train_file. To keep others too, list all in label_names."
        )
    labels.warn_of_likely_mistakes(counts, findings)
    if labels.are_indices(counts):
        return {"num_classes": max(2, max(map(int, counts)) + 1), "label_names": ""}
    if len(counts) < 2:
        raise UserError(f"Every row of train_file has the label {excerpt(first)}. Add rows with another label.")
    return {"num_classes": len(counts), "label_names": labels.join_names(sorted(counts))}


def _check_against_head(own: ClassifierOptions, checkpoint: Checkpoint, findings: Findings) -> None:
    stored = _stored_classes(checkpoint)
    if stored and stored != own.num_classes:
        findings.problems.append(
            f"{checkpoint} has {stored} classes, not {own.num_classes}. Unset num_classes and label_names."
        )
        return
    recorded = labels.split_names(checkpoint.options.get("label_names", ""))
    for name, trained_as in zip(labels.split_names(own.label_names), recorded, strict=False):
        if name != trained_as and name in recorded:
            findings.problems.append(
                f"label_names has {name} where {checkpoint} was trained with {trained_as}. Unset label_names."
            )
            return


TASK = ClassificationSpec(
    name="Classification",
    implementation="knover.tasks.classification.task:Classification",
    scored_fields=("label", "probabilities", "score"),
    columns=("label",),
    has_replies=False,
    metrics=(
        Metric("macro_f1", "higher"),
        *(Metric(name, "higher", when={"num_classes": 2}) for name in ("precision", "recall", "f1")),
    ),
)

TASKS = (TASK,)

MODELS = (
    ModelSpec(
        name="Classifier",
        implementation="knover.tasks.classification.model:Classifier",
        outline="knover.tasks.classification.outline:ClassifierOutline",
        task=TASK.name,
        options=ClassifierOptions,
        record_styles=("knover", "pair"),
        onnx_work=("score",),
        is_one_pass=True,
        own_weight=_HEAD,
        trained_beside_lora=("nsp_head.", "cls_head."),
        metrics=(Metric("cls_loss", "lower"), Metric("cls_acc", "higher")),
    ),
)
