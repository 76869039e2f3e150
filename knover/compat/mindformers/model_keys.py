"""The rules for MindSpore Transformers' model keys, legacy and Mcore: the architecture, the experts and generation."""

import re

from knover.compat.key_rules import SPEED, config_key, in_code, not_applicable, one_of, option, refused, table
from knover.compat.yaml_file import Node
from knover.config.schema import Spec

MODEL = "model.model_config."
GENERATING = "generation_config."
ASCEND = not_applicable("it is for Ascend hardware or MindSpore's compiler")
SCHEDULE = not_applicable("the device chooses the pipeline's schedule, which cannot change the result")
LATENT_SIZES = "q_lora_rank kv_lora_rank qk_rope_head_dim qk_pos_emb_head_dim qk_nope_head_dim qk_head_dim v_head_dim"

FAMILIES = ("llama", "qwen2", "qwen3", "mixtral", "deepseek_v3", "gpt2")
_USE_ROPE_SCALING = "Replace it with rope_scaling, as in {rope_type: yarn, factor: 4}."
_LORA_MODULES = {
    **{f"attention.w{name[0]}": (name,) for name in ("query", "key", "value", "output")},
    **{f"feed_forward.w{number}": (name,) for number, name in enumerate(("gate", "down", "up"), 1)},
    "self_attention.linear_qkv": ("query", "key", "value"),
    "self_attention.linear_proj": ("output",),
    "mlp.linear_fc1": ("gate", "up"),
    "mlp.linear_fc2": ("down",),
}


def _first(node: Node) -> str:
    if len(node.items) > 1:
        raise ValueError("only the balance between experts has a loss. Keep the first number.")
    return node.items[0].text


def _activation(node: Node) -> str:
    return {"swiglu": "silu", "fusedswiglu": "silu", "fast_gelu": "gelu_new"}.get(node.text.lower(), node.text.lower())


def _lora_modules(node: Node) -> str:
    chosen: list[str] = []
    for pattern in [node.text] if "(" in node.text else node.text.split("|"):
        try:
            found = [
                name
                for path, names in _LORA_MODULES.items()
                for name in names
                if re.search(pattern, f"model.layers.0.{path}")
            ]
        except re.error as error:
            raise ValueError(f"not a regular expression ({error}).") from None
        if not found:
            raise ValueError(f"{pattern} matches no matrix of a layer, and only those are adapted. Leave it out.")
        chosen += found
    return ",".join(dict.fromkeys(chosen))


def _sigmoid_if(node: Node) -> str:
    return "sigmoid" if Spec("", kind=bool).parse(node.text) else "softmax"


_CONFIG = {
    "type model_type architectures": in_code(f"a new model's family, which sets its defaults: {', '.join(FAMILIES)}"),
    "num_layers num_hidden_layers": config_key("num_hidden_layers"),
    "num_heads num_attention_heads": config_key("num_attention_heads"),
    "n_kv_heads num_query_groups num_key_value_heads": config_key("num_key_value_heads"),
    "kv_channels head_dim": config_key("key_size", "value_size"),
    "hidden_size": config_key("hidden_size"),
    "vocab_size": config_key("vocab_size"),
    "ffn_hidden_size intermediate_size": config_key("inner_hidden_size"),
    "multiple_of ffn_dim_multiplier": in_code("a legacy Llama's `inner_hidden_size`, where that is not given"),
    "seq_length": in_code("half each to `max_src_len` and `max_tgt_len`"),
    "max_position_embeddings max_position_embedding": config_key("max_position_embeddings"),
    "hidden_act": config_key("hidden_act", convert=_activation),
    "gated_linear_unit": config_key("gated_mlp"),
    "normalization": config_key("norm_type", convert=one_of({"RMSNorm": "rms_norm", "LayerNorm": "layer_norm"})),
    "layernorm_epsilon rms_norm_eps": config_key("epsilon"),
    "add_bias_linear": config_key("qkv_bias", "attention_output_bias", "mlp_bias"),
    "add_qkv_bias qkv_has_bias": in_code("architecture `qkv_bias`"),
    "tie_word_embeddings": config_key("weight_sharing"),
    "hidden_dropout": config_key("hidden_dropout_prob"),
    "attention_dropout": config_key("attention_probs_dropout_prob"),
    "position_embedding_type": config_key(
        "position_type",
        convert=one_of({"rope": "rotary", "learned_absolute": "learned"}),
        note="rope or learned_absolute",
    ),
    "theta rope_theta rotary_base": config_key("rope_theta"),
    "extend_method": refused("only rope_scaling scales positions", remedy=_USE_ROPE_SCALING),
    "scaling_factor": refused("only rope_scaling scales positions", "1", remedy=_USE_ROPE_SCALING),
    "rope_scaling": in_code("architecture `rope_type` and its settings, read as in a model's config.json"),
    "attention_bias": config_key("qkv_bias", "attention_output_bias"),
    "use_sliding_window sliding_window max_window_layers": in_code(
        "architecture `sliding_window`, in the layers from max_window_layers on"
    ),
    "multi_latent_attention": config_key("multi_latent_attention"),
    LATENT_SIZES: in_code("the sizes of latent attention; architecture `key_size` is its two parts together"),
    "qk_layernorm": config_key("qk_norm"),
    "init_method_std initializer_range": config_key("initializer_range"),
    "params_dtype param_init_type": in_code("`weight_dtype`; weights that are trained are always float32"),
    "compute_dtype": in_code("`bf16=auto` for bfloat16, `use_amp` for float16; a CPU computes in float32"),
    "layernorm_compute_dtype layernorm_compute_type softmax_compute_dtype softmax_compute_type rotary_dtype "
    "moe_router_dtype": not_applicable("Paddle chooses it, and rotation and routing are always float32"),
    "bos_token_id eos_token_id pad_token_id ignore_token_id": not_applicable("the tokenizer says so"),
    "batch_size checkpoint_name_or_path": in_code("as the runner's, and `load_checkpoint`, which win"),
    "offset layers_per_stage": in_code("with several stages, `layers_per_stage`"),
    "pp_interleave_num": SCHEDULE,
    "block_size": option("block_size", note="for the server's prefix cache"),
    "num_blocks": option("num_blocks", note="for the server's prefix cache"),
    "use_past use_flash_attention bias_swiglu_fusion apply_rope_fusion is_dynamic qkv_concat "
    "use_contiguous_weight_layout_attention use_interleaved_weight_layout_mlp fine_grain_interleave": SPEED,
    "pet_config.pet_type": in_code("lora, with a `lora_rank`; others are refused"),
    "pet_config.lora_rank": option("lora_rank"),
    "pet_config.lora_alpha": option("lora_alpha"),
    "pet_config.lora_dropout": option("lora_dropout"),
    "pet_config.target_modules": option("lora_target_modules", convert=_lora_modules),
}
_GENERATION = {
    "do_sample top_k top_p": in_code("`decoding_strategy`, `topk` and `topp`; greedy without them"),
    "max_new_tokens min_new_tokens": in_code("`max_dec_len` and `min_dec_len`"),
    "max_decode_length max_length min_length": in_code(
        "`max_total_len` and `min_total_len`, unless the new tokens are limited"
    ),
    "repetition_penalty": option("repetition_penalty"),
    "temperature": option("temperature"),
    "return_dict_in_generate": in_code("`output_name=response,score`"),
    "output_scores output_logits": refused("a whole vocabulary's scores are not written; see output_name=candidates"),
}
_MCORE_EXPERTS = {
    "num_moe_experts n_routed_experts num_local_experts num_experts": config_key("num_experts"),
    "num_experts_per_tok moe_router_topk": config_key("num_experts_per_token"),
    "moe_ffn_hidden_size moe_intermediate_size": config_key("expert_hidden_size"),
    "n_shared_experts shared_expert_num": config_key("num_shared_experts"),
    "first_k_dense_replace": config_key("num_dense_layers"),
    "moe_router_score_function scoring_func": config_key("router_activation"),
    "moe_router_pre_softmax": config_key("router_pre_softmax"),
    "norm_topk_prob": config_key("normalize_expert_weights"),
    "moe_router_topk_scaling_factor routed_scaling_factor": config_key("expert_weight_scale"),
    "moe_router_num_groups n_group": config_key("num_expert_groups"),
    "moe_router_group_topk topk_group": config_key("expert_groups_per_token"),
    "moe_expert_capacity_factor": config_key("expert_capacity_factor"),
    "moe_token_drop_policy": config_key("expert_drop_policy"),
    "moe_aux_loss_coeff": config_key("expert_aux_loss_coef"),
    "moe_router_load_balancing_type": in_code("aux_loss, or none"),
    "moe_router_enable_expert_bias": config_key("expert_bias"),
    "moe_router_bias_update_rate": config_key("expert_bias_update_rate"),
    "print_expert_load": option("print_expert_load"),
    "moe_router_force_expert_balance": refused("tokens always go where the router sends them"),
    "moe_grouped_gemm moe_permute_fusion enable_expert_relocation expert_relocation_initial_iteration "
    "expert_relocation_freq": SPEED,
}
_LEGACY_EXPERTS = {
    "expert_num": config_key(
        "num_experts", convert=lambda node: "0" if node.text == "1" else node.text, note="1 is none"
    ),
    "shared_expert_num": config_key("num_shared_experts"),
    "moe_intermediate_size": config_key("expert_hidden_size"),
    "capacity_factor": config_key(
        "expert_capacity_factor", convert=lambda node: "0" if node.text == "-1" else node.text
    ),
    "num_experts_chosen": config_key("num_experts_per_token"),
    "aux_loss_factor": config_key("expert_aux_loss_coef", convert=_first),
    "first_k_dense_replace": config_key("num_dense_layers"),
    "balance_via_topk_bias": config_key("expert_bias"),
    "topk_bias_update_rate": config_key("expert_bias_update_rate"),
    "use_gating_sigmoid": config_key("router_activation", convert=_sigmoid_if),
    "norm_topk_prob": config_key("normalize_expert_weights"),
    "routed_scaling_factor": config_key("expert_weight_scale"),
    "n_group": config_key("num_expert_groups"),
    "topk_group": config_key("expert_groups_per_token"),
    "enable_sdrop": refused("a full expert drops tokens by expert_drop_policy"),
    "comp_comm_parallel comp_comm_parallel_degree moe_shared_expert_overlap use_gmm use_fused_ops_permute "
    "enable_deredundency npu_nums_per_device enable_gmm_safe_tokens": SPEED,
}
KEY_RULES = table(
    {"model.arch.type": _CONFIG["type model_type architectures"]},
    table(_CONFIG, _GENERATION, _MCORE_EXPERTS, prefix=MODEL),
    table(
        _GENERATION,
        {"bos_token_id eos_token_id pad_token_id": not_applicable("the tokenizer says so")},
        prefix=GENERATING,
    ),
    table(_LEGACY_EXPERTS, prefix="moe_config."),
)
