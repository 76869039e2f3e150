"""BERT, and the models in its form, such as MiniLM."""

from typing import ClassVar

from knover.checkpoint.families.encoder import Encoder, masked_lm_head
from knover.checkpoint.families.family import Conversion, HubTensor, Json, linear
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig

# The hub's key for each of ours.
_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "inner_hidden_size": "intermediate_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "max_position_embeddings": "max_position_embeddings",
    "type_vocab_size": "type_vocab_size",
    "hidden_dropout_prob": "hidden_dropout_prob",
    "attention_probs_dropout_prob": "attention_probs_dropout_prob",
    "initializer_range": "initializer_range",
    "epsilon": "layer_norm_eps",
}
# BERT's next-sentence head has "the reply fits" as its first class, and ours as its second.
_SWAPPED_CLASSES = Conversion(from_hub=lambda weight: weight[..., ::-1], to_hub=lambda weight: weight[..., ::-1])


class Bert(Encoder):
    model_type = "bert"
    class_prefix = "Bert"
    body_prefix = "bert."
    defaults: ClassVar[Json] = {
        "type_vocab_size": 2,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "initializer_range": 0.02,
        "layer_norm_eps": 1e-12,
    }
    layers = "encoder.layer"
    layer_modules: ClassVar[dict[str, str]] = {
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "after_attention.norm": "attention.output.LayerNorm",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "after_mlp.norm": "output.LayerNorm",
    }
    pooler = "pooler.dense"
    classifier = "classifier"

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(auto_map=None, position_embedding_type="absolute")
        hub.expect(is_decoder=False, add_cross_attention=False, tie_word_embeddings=True)
        hub.ignore_prefixes("pooler_", "sbert_", "sentence_", "classifier_", "direct")
        keys = {ours: hub.require(theirs) for ours, theirs in _KEYS.items()}
        return keys | {"type_vocab_size": max(keys["type_vocab_size"], 2), "hidden_act": hub.activation("hidden_act")}

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        hub.update({theirs: getattr(config, ours) for ours, theirs in _KEYS.items()})
        hub["hidden_act"] = config.hidden_act

    def pretraining_heads(self) -> dict[str, HubTensor]:
        transform = "cls.predictions.transform"
        return {
            **linear("nsp_head.pooler", "pooler.dense"),
            **linear("nsp_head.classifier", "cls.seq_relationship", conversion=_SWAPPED_CLASSES, is_in_head=True),
            **masked_lm_head(f"{transform}.dense", f"{transform}.LayerNorm", "cls.predictions.bias"),
        }


FAMILY = Bert()
