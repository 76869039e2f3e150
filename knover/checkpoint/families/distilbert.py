"""DistilBERT: BERT without segment embeddings, and with a ReLU before its classifier."""

from typing import ClassVar

from knover.checkpoint.families.encoder import Encoder, masked_lm_head
from knover.checkpoint.families.family import HubTensor, Json
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig

# The hub's key for each of ours.
_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "dim",
    "inner_hidden_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "max_position_embeddings": "max_position_embeddings",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "initializer_range": "initializer_range",
}


class DistilBert(Encoder):
    model_type = "distilbert"
    class_prefix = "DistilBert"
    body_prefix = "distilbert."
    defaults: ClassVar[Json] = {
        "activation": "gelu",
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "initializer_range": 0.02,
    }
    layers = "transformer.layer"
    layer_modules: ClassVar[dict[str, str]] = {
        "attention.query": "attention.q_lin",
        "attention.key": "attention.k_lin",
        "attention.value": "attention.v_lin",
        "attention.output": "attention.out_lin",
        "after_attention.norm": "sa_layer_norm",
        "mlp.up": "ffn.lin1",
        "mlp.down": "ffn.lin2",
        "after_mlp.norm": "output_layer_norm",
    }
    pooler = "pre_classifier"
    classifier = "classifier"

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(auto_map=None, tie_word_embeddings=True)
        hub.ignore("qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds", "tie_weights_")
        return {
            **{ours: hub.require(theirs) for ours, theirs in _KEYS.items()},
            "hidden_act": hub.activation("activation"),
            "type_vocab_size": 0,
            "epsilon": 1e-12,
            "pooler_act": "relu",
        }

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        hub.update({theirs: getattr(config, ours) for ours, theirs in _KEYS.items()})
        hub["activation"] = config.hidden_act

    def pretraining_heads(self) -> dict[str, HubTensor]:
        return masked_lm_head("vocab_transform", "vocab_layer_norm", "vocab_projector.bias")


FAMILY = DistilBert()
