"""Which architecture keys the ONNX graph implements. Planning imports this, so it must not import Paddle or ONNX.

Paddle runs the model's own layers, and so implements every key. The ONNX graph is a second copy of those layers.
A key that is not listed here must have its default value, so a new key keeps a model off ONNX Runtime until the graph
implements it.
"""

from knover.common.errors import UserError
from knover.config.model_config import KEYS, ModelConfig

GRAPH_VERSION = 4
"""Raise it when a conversion gives another graph, so that the cached ones are not used."""

ONNX_KEYS = frozenset(
    {
        # Sizes
        "hidden_size",
        "num_hidden_layers",
        "n_layer_per_block",
        "inner_hidden_size",
        # Embeddings
        "vocab_size",
        "max_position_embeddings",
        "type_vocab_size",
        "role_type_size",
        "use_role",
        "latent_type_size",
        "emb_size",
        "emb_mapping_in",
        "scale_embeddings",
        # Attention
        "num_attention_heads",
        "num_key_value_heads",
        "key_size",
        "value_size",
        "qkv_bias",
        "attention_output_bias",
        "context_attention",
        "qk_norm",
        "query_pre_attn_scalar",
        "attention_softcap",
        "sliding_window",
        "window_pattern",
        # Positions
        "position_type",
        "rope_theta",
        "rope_factor",
        "rope_low_freq_factor",
        "rope_high_freq_factor",
        "rope_original_positions",
        "rope_pattern",
        "rope_local_theta",
        "partial_rotary_factor",
        "rope_interleaved",
        "rope_type",
        "rope_attention_factor",
        "rope_beta_fast",
        "rope_beta_slow",
        "rope_truncate",
        "rope_short_factors",
        "rope_long_factors",
        # Norms and residuals
        "norm_type",
        "epsilon",
        "pre_encoder_cmd",
        "preprocess_cmd",
        "postprocess_cmd",
        # Feed-forward block
        "hidden_act",
        "gated_mlp",
        "mlp_bias",
        # Experts
        "num_experts",
        "num_experts_per_token",
        "expert_hidden_size",
        "num_shared_experts",
        "shared_expert_hidden_size",
        "shared_expert_gate",
        "num_dense_layers",
        "router_activation",
        "router_pre_softmax",
        "normalize_expert_weights",
        "expert_weight_scale",
        "num_expert_groups",
        "expert_groups_per_token",
        "experts_scoring_a_group",
        "expert_bias",
        # Output layer
        "head_transform",
        "post_cls_cmd",
        "cls_bias",
        "weight_sharing",
        "final_logit_softcap",
        "pooler_act",
    }
)

TRAINING_KEYS = frozenset(
    {
        "hub_family",
        "initializer_range",
        "hidden_dropout_prob",
        "attention_probs_dropout_prob",
        "embedding_dropout_prob",
        "expert_capacity_factor",
        "expert_drop_policy",
        "expert_aux_loss_coef",
        "expert_bias_update_rate",
    }
)
"""These have no effect on inference, so no back end needs to implement them."""


class NotImplementedInOnnx(UserError):
    """With backend=auto, a job then uses Paddle."""

    def __init__(self, what: str) -> None:
        super().__init__(f"ONNX Runtime cannot run {what}. Unset backend and quantization, and use Paddle.")
        self.what = what


def why_onnx_cannot(config: ModelConfig) -> str | None:
    """What the ONNX graph lacks for this model, or None. The words fit after "ONNX Runtime cannot generate with"."""
    unsupported = []
    for name, spec in KEYS.items():
        value = getattr(config, name)
        if name not in ONNX_KEYS | TRAINING_KEYS and value != spec.default:
            unsupported.append(f"{name}={value}")
    return f"a model that has {', '.join(unsupported)}" if unsupported else None
