"""What BERT and its kin share: the embeddings, and the heads of rerankers and classifiers."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from knover.checkpoint.families.family import Conversion, Family, HubTensor, Json, layer, linear
from knover.config.model_config import ModelConfig

# A cross-encoder has one logit and a sigmoid. That equals a softmax over our two logits, if the first is zero.
_ONE_LOGIT = Conversion(
    from_hub=lambda weight: np.concatenate([np.zeros_like(weight), weight], axis=-1),
    to_hub=lambda weight: weight[..., 1:] - weight[..., :1],
)
# RoBERTa has one segment embedding, and we need one for the context and one for the reply.
_TWO_SEGMENTS = Conversion(
    from_hub=lambda rows: np.repeat(rows, 2, axis=0) if len(rows) == 1 else rows,
    to_hub=lambda rows: rows,
)


def label_names(hub: Mapping[str, Any]) -> list[str]:
    """The labels of a model's classifier, by their ids. A cross-encoder has one, and a model with no such head none."""
    names = hub.get("id2label") or {}
    if len(names) == 1:
        return [str(name) for name in names.values()]
    is_classifier = any(str(name).endswith("ForSequenceClassification") for name in hub.get("architectures") or ())
    # Our classifier picks one label by a softmax, so a head with several sigmoids or a regression is of no use to it.
    if not is_classifier or hub.get("problem_type") not in (None, "single_label_classification"):
        return []
    defaults = unnamed_labels(len(names) or hub.get("num_labels") or 2)
    return [str(names.get(str(index), default)) for index, default in enumerate(defaults)]


def unnamed_labels(count: int) -> list[str]:
    """What transformers calls labels that have no names."""
    return [f"LABEL_{index}" for index in range(count)]


def label_entries(names: Sequence[str]) -> Json:
    """The keys of a config.json that name its labels."""
    return {
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
    }


class Encoder(Family):
    is_encoder = True
    ignored_tensors = r"_ids$|decoder\.|^vocab_projector\.|classifier\.|^pooler\.|^qa_outputs\."
    layers: ClassVar[str]
    """What precedes a layer's number."""
    layer_modules: ClassVar[dict[str, str]]
    """The hub's name for each module of our layer."""
    pooler: ClassVar[str]
    """The layer between the first token and the classifier."""
    classifier: ClassVar[str]

    def model_options(self, hub: Mapping[str, Any]) -> Json:
        names = label_names(hub)
        if len(names) < 2:
            return {"model": "NSPModel"}
        options = {"model": "Classifier", "num_classes": len(names)}
        if names != unnamed_labels(len(names)):
            options["label_names"] = "\n".join(names)
        return options

    def tensors(self, config: ModelConfig, hub: Mapping[str, Any]) -> dict[str, HubTensor]:
        tensors = {
            "transformer.embeddings.token.weight": HubTensor("embeddings.word_embeddings.weight"),
            "transformer.embeddings.position.weight": HubTensor("embeddings.position_embeddings.weight"),
            "transformer.embeddings.token_type.weight": HubTensor(
                "embeddings.token_type_embeddings.weight", conversion=_TWO_SEGMENTS
            ),
            **layer("transformer.before_layers.norm", "embeddings.LayerNorm"),
        }
        for depth in range(config.num_hidden_layers):
            for ours, theirs in self.layer_modules.items():
                module = layer if ours.endswith("norm") else linear
                tensors |= module(f"transformer.layers.{depth}.{ours}", f"{self.layers}.{depth}.{theirs}")

        num_labels = len(label_names(hub))
        if not num_labels:
            return tensors | self.pretraining_heads()
        # BERT's pooler is a part of its body. The others have theirs in the head.
        tensors |= linear("nsp_head.pooler", self.pooler, is_in_head=not self.pooler.startswith("pooler."))
        if num_labels == 1:
            return tensors | linear("nsp_head.classifier", self.classifier, conversion=_ONE_LOGIT, is_in_head=True)
        return tensors | linear("cls_head", self.classifier, is_in_head=True)

    @abstractmethod
    def pretraining_heads(self) -> dict[str, HubTensor]:
        """The heads that a model without a classifier may have."""


def masked_lm_head(dense: str, norm: str, bias: str) -> dict[str, HubTensor]:
    return {
        **linear("lm_head.dense", dense, is_in_head=True),
        **layer("lm_head.steps.norm", norm, is_in_head=True),
        "lm_head.bias": HubTensor(bias, is_in_head=True),
    }
