"""The name and shape of each weight that the layers declare, without Paddle. A test compares the two for every key."""

from knover.config.model_config import ModelConfig

Shapes = dict[str, tuple[int, ...]]


def linear(module: str, inputs: int, outputs: int, bias: bool = True) -> Shapes:
    shapes: Shapes = {f"{module}.weight": (inputs, outputs)}
    if bias:
        shapes[f"{module}.bias"] = (outputs,)
    return shapes


def transformer(module: str, config: ModelConfig) -> Shapes:
    tables = {
        "token": config.vocab_size,
        "token_type": config.type_vocab_size,
        "position": config.max_position_embeddings if config.position_type == "learned" else 0,
        "role": config.role_type_size if config.use_role else 0,
    }
    shapes: Shapes = {
        f"{module}.embeddings.{table}.weight": (rows, config.emb_size) for table, rows in tables.items() if rows
    }
    if config.emb_mapping_in:
        shapes |= linear(f"{module}.mapping", config.emb_size, config.hidden_size)
    shapes |= _steps(f"{module}.before_layers", config.pre_encoder_cmd, config.hidden_size, config)
    for block, depth in enumerate(range(0, config.num_hidden_layers, config.n_layer_per_block)):
        shapes |= _layer(f"{module}.layers.{block}", config, depth)
    return shapes | _steps(f"{module}.after_layers", config.preprocess_cmd, config.hidden_size, config)


def vocabulary_head(module: str, config: ModelConfig) -> Shapes:
    shapes: Shapes = {}
    if not config.weight_sharing:
        shapes[f"{module}.weight"] = (config.emb_size, config.vocab_size)
    if config.cls_bias:
        shapes[f"{module}.bias"] = (config.vocab_size,)
    if config.head_transform:
        shapes |= linear(f"{module}.dense", config.hidden_size, config.emb_size)
        shapes |= _steps(f"{module}.steps", config.post_cls_cmd, config.emb_size, config)
    return shapes


def pair_head(module: str, config: ModelConfig) -> Shapes:
    width = config.hidden_size
    return linear(f"{module}.pooler", width, width) | linear(f"{module}.classifier", width, 2)


def _layer(module: str, config: ModelConfig, depth: int) -> Shapes:
    width = config.hidden_size
    shapes = _steps(f"{module}.before_attention", config.preprocess_cmd, width, config)
    attention = _latent_attention if config.multi_latent_attention else _attention
    shapes |= attention(f"{module}.attention", config)
    shapes |= _steps(f"{module}.after_attention", config.postprocess_cmd, width, config)
    shapes |= _steps(f"{module}.before_mlp", config.preprocess_cmd, width, config)
    if config.has_experts(depth):
        shapes |= _experts(f"{module}.mlp", config)
    else:
        shapes |= _feed_forward(f"{module}.mlp", config.inner_hidden_size, config)
    return shapes | _steps(f"{module}.after_mlp", config.postprocess_cmd, width, config)


def _attention(module: str, config: ModelConfig) -> Shapes:
    width, heads, kv_heads = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
    shapes = linear(f"{module}.query", width, heads * config.key_size, config.qkv_bias)
    shapes |= linear(f"{module}.key", width, kv_heads * config.key_size, config.qkv_bias)
    shapes |= linear(f"{module}.value", width, kv_heads * config.value_size, config.qkv_bias)
    shapes |= linear(f"{module}.output", heads * config.value_size, width, config.attention_output_bias)
    if config.qk_norm:
        shapes |= _norm(f"{module}.query_norm", config.key_size, config)
        shapes |= _norm(f"{module}.key_norm", config.key_size, config)
    return shapes


def _latent_attention(module: str, config: ModelConfig) -> Shapes:
    width, heads = config.hidden_size, config.num_attention_heads
    query_rank, rank, rotary_size = config.q_lora_rank, config.kv_lora_rank, config.qk_rope_head_dim
    shapes = linear(f"{module}.query_down", width, query_rank, config.qkv_bias) if query_rank else {}
    shapes |= linear(f"{module}.query", query_rank or width, heads * config.key_size, bias=False)
    shapes |= linear(f"{module}.kv_down", width, rank + rotary_size, config.qkv_bias)
    shapes |= linear(f"{module}.kv_up", rank, heads * (config.key_size - rotary_size + config.value_size), bias=False)
    shapes |= linear(f"{module}.output", heads * config.value_size, width, config.attention_output_bias)
    if config.qk_norm:
        shapes |= _norm(f"{module}.kv_norm", rank, config)
    if config.qk_norm and query_rank:
        shapes |= _norm(f"{module}.query_norm", query_rank, config)
    return shapes


def _experts(module: str, config: ModelConfig) -> Shapes:
    shared_width = config.num_shared_experts * config.shared_expert_hidden_size
    shapes: Shapes = {f"{module}.router": (config.hidden_size, config.num_experts)}
    if config.expert_bias:
        shapes[f"{module}.router_bias"] = (config.num_experts,)
    if shared_width and config.shared_expert_gate:
        shapes[f"{module}.shared_gate"] = (config.hidden_size, 1)
    for expert in range(config.num_experts):
        shapes |= _feed_forward(f"{module}.experts.{expert}", config.expert_hidden_size, config)
    if shared_width:
        shapes |= _feed_forward(f"{module}.shared", shared_width, config)
    return shapes


def _feed_forward(module: str, width: int, config: ModelConfig) -> Shapes:
    shapes = linear(f"{module}.gate", config.hidden_size, width, config.mlp_bias) if config.gated_mlp else {}
    shapes |= linear(f"{module}.up", config.hidden_size, width, config.mlp_bias)
    return shapes | linear(f"{module}.down", width, config.hidden_size, config.mlp_bias)


def _steps(module: str, command: str, width: int, config: ModelConfig) -> Shapes:
    return _norm(f"{module}.norm", width, config) if "n" in command else {}


def _norm(module: str, width: int, config: ModelConfig) -> Shapes:
    names = ("weight", "bias") if config.norm_type == "layer_norm" else ("weight",)
    return {f"{module}.{name}": (width,) for name in names}
