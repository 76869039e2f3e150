"""What planning knows of NextSentencePrediction and its model."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.common.errors import Findings, excerpt
from knover.config.jobs import EVALUATE, SCORED_JOBS
from knover.config.schema import option
from knover.models.options import NSPOptions
from knover.tasks.spec import Evidence, Metric, ModelSpec, TaskSpec

NEGATIVE_KINDS = ("random", "similar", "dialogue")


def split_kinds(text: str) -> list[str]:
    kinds = [kind.strip() for kind in text.split(",")]
    for kind in kinds:
        if kind not in NEGATIVE_KINDS:
            raise ValueError(f"expected some of {', '.join(NEGATIVE_KINDS)}, found {excerpt(kind)}.")
    return kinds


@dataclass(frozen=True)
class NextSentenceOptions:
    """Training and evaluating a reranker"""

    WHEN: ClassVar[dict[str, Any]] = {"task": "NextSentencePrediction"}

    mix_negative_sample: bool = option(
        False,
        "Give rows labelled 1 a negative too: the same context with another row's reply. "
        "Rows without a label always get one.",
        jobs=SCORED_JOBS,
    )
    num_negatives: int = option(
        1, "How many wrong replies are made for each right one.", jobs=SCORED_JOBS, at_least=1, at_most=100
    )
    negative_kinds: str = option(
        "random",
        "The kinds of wrong reply to make, separated by commas, which take turns. similar is another row's reply that "
        "shares the context's rarer words, and dialogue is another turn of the same dialogue.",
        jobs=SCORED_JOBS,
        choices=NEGATIVE_KINDS,
        check_other=split_kinds,
    )
    group_loss: bool = option(
        False, "Add the loss of picking each right reply out of a group with its wrong ones.", jobs=SCORED_JOBS
    )
    ranking_metrics: bool = option(True, "Rank each reply among nine replies from other rows.", jobs=EVALUATE)


class NextSentenceSpec(TaskSpec):
    def derive_options(self, evidence: Evidence, findings: Findings) -> dict[str, Any]:
        derived = super().derive_options(evidence, findings)
        if evidence.is_chat_model:
            derived |= {"attention_style": "causal", "use_mlm": False}
        return derived


TASK = NextSentenceSpec(
    name="NextSentencePrediction",
    implementation="knover.tasks.next_sentence.task:NextSentencePrediction",
    options=NextSentenceOptions,
    scored_fields=("score",),
    uses_labels=True,
    metrics=(
        Metric("group_loss", "lower", when={"group_loss": True}),
        Metric("group_acc", "higher", when={"group_loss": True}),
    ),
)

TASKS = (TASK,)

MODELS = (
    ModelSpec(
        name="NSPModel",
        implementation="knover.models.nsp_model:NSPModel",
        outline="knover.models.outlines:RerankerOutline",
        task=TASK.name,
        options=NSPOptions,
        record_styles=("knover", "pair", "chat"),
        needs_mask="use_mlm",
        onnx_work=("score",),
        is_one_pass=True,
        training_heads=("use_mlm",),
        own_weight="nsp_head.classifier.weight",
        trained_beside_lora=("nsp_head.",),
        is_reranker=True,
        metrics=(
            Metric("nsp_loss", "lower"),
            Metric("nsp_acc", "higher"),
            Metric("mlm_loss", "lower", when={"use_mlm": True}),
        ),
    ),
)
