"""A model's settings and weights in a GGUF file."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from knover.checkpoint.base import Array, Checkpoint
from knover.checkpoint.gguf.vocabulary import add_vocabulary
from knover.checkpoint.hugging_face.export import HubLayout
from knover.checkpoint.hugging_face.tensor_files import cast
from knover.common.errors import UserError, some_of
from knover.config.hub_rope import yarn_attention_factor
from knover.config.model_config import ModelConfig, parse_factors
from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer

logger = logging.getLogger(__name__)

_TYPES = {
    "f32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
# llama.cpp's name for each of our modules, outside the layers and within one.
_MODULES = {
    "transformer.embeddings.token": "token_embd",
    "transformer.embeddings.position": "position_embd",
    "transformer.after_layers.norm": "output_norm",
    "lm_head": "output",
}
_LAYER_MODULES = {
    "before_attention.norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "attention.output": "attn_output",
    "after_attention.norm": "post_attention_norm",
    "before_mlp.norm": "ffn_norm",
    "mlp.gate": "ffn_gate",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
    "after_mlp.norm": "post_ffw_norm",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate": "ffn_gate_exps",
    "mlp.experts.up": "ffn_up_exps",
    "mlp.experts.down": "ffn_down_exps",
    "mlp.shared_gate": "ffn_gate_inp_shexp",
    "mlp.shared.gate": "ffn_gate_shexp",
    "mlp.shared.up": "ffn_up_shexp",
    "mlp.shared.down": "ffn_down_shexp",
}
# Where a family joins these with other weights in one tensor, llama.cpp does too, under this name.
_JOINED_MODULES = {"attn_q": "attn_qkv", "attn_k": "attn_qkv", "attn_v": "attn_qkv", "ffn_gate": "ffn_up"}
_OUR_NAME = re.compile(r"(transformer\.layers\.(?P<depth>\d+)\.)?(?P<module>.+?)(\.(?P<kind>weight|bias))?")
_ALWAYS_FLOAT32 = ("position_embd", "ffn_gate_inp")


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array]


def check_exportable(layout: HubLayout, source: object) -> None:
    """llama.cpp has one fixed network for each family. Refuse what it would compute differently."""
    family, config = layout.family, layout.config
    if not family.gguf_architecture:
        reason = "writes chat models" if family.is_encoder else "does not write that family"
        raise UserError(f"{source} is a {family.model_type} model, and export_gguf {reason}. Use export_hf.")
    differences = family.gguf_differences(config)
    if config.hidden_act not in family.gguf_activations:
        differences.append("hidden_act")
    if config.num_dense_layers:
        differences.append("num_dense_layers")
    if config.qk_norm and config.qkv_bias:
        differences.append("qkv_bias")
    # llama.cpp has Llama 3's scaling and LongRoPE in one architecture each, and fixed limits for YaRN's blend.
    owner = {"llama3": "llama", "longrope": "phi3"}.get(config.rope_type, family.gguf_architecture)
    is_scaled = config.rope_type != "llama3" or config.rope_factor != 1
    if is_scaled and (owner != family.gguf_architecture or config.rope_type == "dynamic"):
        differences.append("rope_type")
    if config.rope_type == "yarn" and (config.rope_beta_fast, config.rope_beta_slow, config.rope_truncate) != (
        32,
        1,
        True,
    ):
        differences.append("rope_beta_fast, rope_beta_slow or rope_truncate")
    if differences:
        raise UserError(
            f"{source} cannot be exported: llama.cpp's {family.gguf_architecture} would not follow its "
            f"{some_of(differences)}. Use export_hf."
        )


def context_length(layout: HubLayout) -> int:
    """The longest sequence for which llama.cpp computes what we do."""
    config = layout.config
    if config.sliding_window and not layout.family.gguf_has_windows:
        return min(config.sliding_window, config.max_position_embeddings)
    return config.max_position_embeddings


def write_gguf(
    path: Path, layout: HubLayout, weights: Checkpoint, tokenizer: HuggingFaceTokenizer, gguf_type: str, name: str
) -> None:
    """Only one tensor is in memory at a time."""
    matrix_type, file_type = _TYPES[gguf_type]
    writer = gguf.GGUFWriter(path, layout.family.gguf_architecture)
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_settings(writer, layout)
    add_vocabulary(writer, tokenizer, layout.config.vocab_size)

    tensors = [*_rope_tensors(layout.config), *_weight_tensors(layout, weights)]
    types = [_type_of(tensor, matrix_type) for tensor in tensors]
    for tensor, tensor_type in zip(tensors, types, strict=True):
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor_type))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, raw_dtype=tensor_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor, tensor_type in zip(tensors, types, strict=True):
            dtype = "float16" if tensor_type == gguf.GGMLQuantizationType.F16 else "float32"
            writer.write_tensor_data(gguf.quantize(cast(tensor.read(), dtype, tensor.name), tensor_type))
    finally:
        writer.close()


def _type_of(tensor: _Tensor, matrix_type: gguf.GGMLQuantizationType) -> gguf.GGMLQuantizationType:
    if len(tensor.shape) == 1 or any(module in tensor.name for module in _ALWAYS_FLOAT32):
        return gguf.GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    if tensor.shape[-1] % block_size:
        logger.info(f"{tensor.name} is written in F16, because its rows are not whole blocks of {block_size}.")
        return gguf.GGMLQuantizationType.F16
    return matrix_type


def _add_settings(writer: gguf.GGUFWriter, layout: HubLayout) -> None:
    config = layout.config
    writer.add_context_length(context_length(layout))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.inner_hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.key_size)
    writer.add_value_length(config.value_size)
    if config.norm_type == "rms_norm":
        writer.add_layer_norm_rms_eps(config.epsilon)
    else:
        writer.add_layer_norm_eps(config.epsilon)
    if layout.family.gguf_has_windows:
        writer.add_sliding_window(config.sliding_window)
    if config.attention_softcap:
        writer.add_attn_logit_softcapping(config.attention_softcap)
    if config.final_logit_softcap:
        writer.add_final_logit_softcapping(config.final_logit_softcap)
    if config.num_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_token)
        writer.add_expert_feed_forward_length(config.expert_hidden_size)
    if config.num_shared_experts:
        writer.add_expert_shared_feed_forward_length(config.shared_expert_hidden_size)
    if config.position_type == "rotary":
        _add_rope_settings(writer, config)


def _add_rope_settings(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_rope_dimension_count(config.rotary_size)
    writer.add_rope_freq_base(config.rope_theta)
    if config.rope_local_theta:
        writer.add_rope_freq_base_swa(config.rope_local_theta)
    if config.rope_type in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rope_type))
        writer.add_rope_scaling_factor(config.rope_factor)
    if config.rope_type in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(config.rope_original_positions)
        # llama.cpp applies YaRN's usual factor by itself.
        usual_factor = yarn_attention_factor(config.rope_factor) if config.rope_type == "yarn" else 1
        writer.add_rope_scaling_attn_factors(config.rope_attention_factor / usual_factor)


def _rope_tensors(config: ModelConfig) -> Iterator[_Tensor]:
    """llama.cpp takes Llama 3's scaling, and LongRoPE's, as a divisor for each frequency."""
    divisors = {}
    if config.rope_type == "longrope":
        divisors["rope_factors_long.weight"] = np.array(parse_factors(config.rope_long_factors))
        divisors["rope_factors_short.weight"] = np.array(parse_factors(config.rope_short_factors))
    elif config.rope_type == "llama3" and config.rope_factor != 1:
        frequencies = config.rope_theta ** -(np.arange(0, config.rotary_size, 2) / config.rotary_size)
        turns = config.rope_original_positions * frequencies / (2 * math.pi)
        kept = np.interp(turns, [config.rope_low_freq_factor, config.rope_high_freq_factor], [0, 1])
        divisors["rope_freqs.weight"] = 1 / (kept + (1 - kept) / config.rope_factor)
    for name, values in divisors.items():
        yield _Tensor(name, values.shape, partial(values.astype, np.float32))


def _weight_tensors(layout: HubLayout, weights: Checkpoint) -> Iterator[_Tensor]:
    """llama.cpp's matrices are [outputs, inputs], and a layer's experts are one tensor, [experts, outputs, inputs]."""
    parts = defaultdict(list)
    for name, hub_tensor in layout.tensors.items():
        parts[_gguf_name(name, is_joined=hub_tensor.outputs is not None)].append(name)

    def read(names: list[str], shape: tuple[int, ...]) -> Array:
        return np.concatenate([_read_weight(layout, weights, name) for name in names]).reshape(shape)

    for gguf_name, names in parts.items():
        shapes = [weights.shapes[name] if _is_table(name) else weights.shapes[name][::-1] for name in names]
        shape = (sum(part[0] for part in shapes), *shapes[0][1:])
        if "_exps." in gguf_name:
            shape = (len(names), *shapes[0])
        yield _Tensor(gguf_name, shape, partial(read, names, shape))


def _gguf_name(name: str, is_joined: bool) -> str:
    match = _OUR_NAME.fullmatch(re.sub(r"\.experts\.\d+", ".experts", name))
    assert match
    kind = match["kind"] or "weight"
    if match["depth"] is None:
        return f"{_MODULES[match['module']]}.{kind}"
    module = _LAYER_MODULES[match["module"]]
    if is_joined:
        module = _JOINED_MODULES.get(module, module)
    return f"blk.{match['depth']}.{module}.{kind}"


def _is_table(name: str) -> bool:
    return name.startswith("transformer.embeddings.")


def _read_weight(layout: HubLayout, weights: Checkpoint, name: str) -> Array:
    values = weights.weight(name) if _is_table(name) else weights.weight(name).T
    is_rotated = re.search(r"\.attention\.(query|key)\.", name)
    if is_rotated and layout.family.gguf_interleaves_rope and not layout.config.rope_interleaved:
        # Reorder each head's outputs, so that the coordinates which we rotate together become neighbours.
        halves = values.reshape(-1, 2, layout.config.key_size // 2, *values.shape[1:])  # [heads, 2, pairs, ...]
        values = halves.swapaxes(1, 2).reshape(values.shape)
    return values
