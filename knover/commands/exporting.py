"""What the jobs that export to other programs share."""

import logging

from knover.checkpoint.adapter import plain_weights
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.families.encoder import unnamed_labels
from knover.checkpoint.hugging_face.export import HubLayout, hub_layout
from knover.common.errors import UserError
from knover.planning.plan import Plan
from knover.tasks.classification.labels import split_names

logger = logging.getLogger(__name__)


def open_for_export(plan: Plan) -> tuple[Checkpoint, HubLayout]:
    """The model's weights, with any adapters merged into them, and their places in transformers."""
    assert plan.start.checkpoint
    weights = plain_weights(plan.start.checkpoint, plan.options.weights.quantization)
    has_head = plan.tokenizer.record_style == "pair" and not plan.options.is_a("model", "SentenceEncoder")
    labels = _labels(plan, weights) if has_head else []
    layout = hub_layout(weights, plan.model.architecture, plan.tokenizer, labels)
    weights.verify(for_resuming=False)
    return weights, layout


def _labels(plan: Plan, weights: Checkpoint) -> list[str]:
    """The outputs of an encoder's head. A reranker is exported with one, as a cross-encoder."""
    if "cls_head.weight" in weights.shapes:
        return split_names(plan.options["label_names"]) or unnamed_labels(weights.shapes["cls_head.weight"][-1])
    if "nsp_head.classifier.weight" not in weights.shapes:
        raise UserError(f"{weights} has no trained head to export. Train it as an NSPModel or a Classifier first.")
    if plan.options["attention_style"] != "bidirectional":
        raise UserError(f"{weights} cannot be exported: a cross-encoder needs attention_style=bidirectional.")
    return unnamed_labels(1)


def warn_of_system_prompt(plan: Plan) -> None:
    if prompt := plan.options.records.system_prompt:
        logger.warning(
            f"The folder does not hold the system prompt that it was trained with. Send it yourself: {prompt!r}"
        )
