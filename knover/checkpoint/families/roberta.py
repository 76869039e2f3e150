"""RoBERTa: BERT whose positions count from just after its padding id."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from knover.checkpoint.families.bert import Bert
from knover.checkpoint.families.encoder import masked_lm_head
from knover.checkpoint.families.family import Conversion, HubTensor, Json, linear
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Roberta(Bert):
    model_type = "roberta"
    class_prefix = "Roberta"
    body_prefix = "roberta."
    pooler = "classifier.dense"
    classifier = "classifier.out_proj"

    def read_config(self, hub: HubConfig) -> Json:
        keys = super().read_config(hub)
        keys["max_position_embeddings"] -= _first_position(hub.content)
        return keys

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["max_position_embeddings"] += _first_position(hub)

    def tensors(self, config: ModelConfig, hub: Mapping[str, Any]) -> dict[str, HubTensor]:
        first = _first_position(hub)
        offset = Conversion(from_hub=lambda rows: rows[first:], to_hub=lambda rows: np.pad(rows, ((first, 0), (0, 0))))
        positions = HubTensor("embeddings.position_embeddings.weight", conversion=offset)
        return super().tensors(config, hub) | {"transformer.embeddings.position.weight": positions}

    def pretraining_heads(self) -> dict[str, HubTensor]:
        return {
            **linear("nsp_head.pooler", "pooler.dense"),
            **masked_lm_head("lm_head.dense", "lm_head.layer_norm", "lm_head.bias"),
        }


def _first_position(hub: Mapping[str, Any]) -> int:
    pad_id = hub.get("pad_token_id")
    return 2 if pad_id is None else int(pad_id) + 1


FAMILY = Roberta()
