"""GPT-2. Its Conv1D layers are [inputs, outputs], as ours are."""

from collections.abc import Mapping
from typing import Any, ClassVar

from knover.checkpoint.families.family import Family, HubTensor, Json, layer
from knover.config.hub_config import HubConfig
from knover.config.model_config import CAUSAL_DECODER, ModelConfig

# The hub's key for each of ours.
_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "n_positions",
    "hidden_dropout_prob": "resid_pdrop",
    "embedding_dropout_prob": "embd_pdrop",
    "attention_probs_dropout_prob": "attn_pdrop",
    "initializer_range": "initializer_range",
    "epsilon": "layer_norm_epsilon",
    "weight_sharing": "tie_word_embeddings",
}


class GPT2(Family):
    model_type = "gpt2"
    class_prefix = "GPT2"
    body_prefix = "transformer."
    ignored_tensors = r"\.attn\.(masked_)?bias$|^lm_head\.weight$"
    defaults: ClassVar[Json] = {
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "initializer_range": 0.02,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    }
    gguf_architecture = "gpt2"
    gguf_activations = ("gelu_new",)

    def class_name(self) -> str:
        return "GPT2LMHeadModel"

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(auto_map=None, add_cross_attention=False)
        hub.expect(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        hub.ignore("n_ctx", "reorder_and_upcast_attn")
        hub.ignore_prefixes("summary_")
        return {
            **CAUSAL_DECODER,
            **{ours: hub.require(theirs) for ours, theirs in _KEYS.items()},
            "inner_hidden_size": hub.get("n_inner"),
            "hidden_act": hub.activation("activation_function"),
        }

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        hub.update({theirs: getattr(config, ours) for ours, theirs in _KEYS.items()})
        hub["n_inner"] = config.inner_hidden_size
        hub["activation_function"] = config.hidden_act
        if config.embedding_dropout_prob is None:
            hub["embd_pdrop"] = config.hidden_dropout_prob

    def tensors(self, config: ModelConfig, hub: Mapping[str, Any]) -> dict[str, HubTensor]:
        tensors = {
            "transformer.embeddings.token.weight": HubTensor("wte.weight"),
            "transformer.embeddings.position.weight": HubTensor("wpe.weight"),
        }
        width = config.hidden_size
        for depth in range(config.num_hidden_layers):
            ours, theirs = f"transformer.layers.{depth}", f"h.{depth}"
            tensors |= layer(f"{ours}.before_attention.norm", f"{theirs}.ln_1")
            tensors |= layer(f"{ours}.attention.query", f"{theirs}.attn.c_attn", outputs=slice(0, width))
            tensors |= layer(f"{ours}.attention.key", f"{theirs}.attn.c_attn", outputs=slice(width, 2 * width))
            tensors |= layer(f"{ours}.attention.value", f"{theirs}.attn.c_attn", outputs=slice(2 * width, None))
            tensors |= layer(f"{ours}.attention.output", f"{theirs}.attn.c_proj")
            tensors |= layer(f"{ours}.before_mlp.norm", f"{theirs}.ln_2")
            tensors |= layer(f"{ours}.mlp.up", f"{theirs}.mlp.c_fc")
            tensors |= layer(f"{ours}.mlp.down", f"{theirs}.mlp.c_proj")
        tensors |= layer("transformer.after_layers.norm", "ln_f")
        if not config.weight_sharing:
            tensors["lm_head.weight"] = HubTensor("lm_head.weight", is_transposed=True, is_in_head=True)
        return tensors


FAMILY = GPT2()
