"""Writing a checkpoint back as a folder that transformers loads."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.hugging_face.config import translate
from knover.checkpoint.hugging_face.decoders import GPT2_KEYS, LLAMA_3_KEYS, SAME_IN_LLAMA
from knover.checkpoint.manifest import ARCHITECTURE, write_json
from knover.checkpoint.native import WEIGHTS, write_tensors
from knover.common.errors import Findings, UserError, some_of
from knover.config.model_config import ModelConfig, parse_architecture
from knover.data.tokenizers.base import Tokenizer


def export(checkpoint: Checkpoint, shape: ModelConfig, tokenizer: Tokenizer, folder: Path) -> None:
    if tokenizer.record_style != "chat":
        raise UserError(f"{checkpoint} cannot be exported: only a model that began as Llama, Qwen2 or GPT-2 can.")
    config = _llama_config(shape) if shape.position_type == "rotary" else _gpt2_config(shape)
    config |= {"initializer_range": shape.initializer_range, "tie_word_embeddings": shape.weight_sharing}
    config |= {"torch_dtype": "float32", "bos_token_id": None, "eos_token_id": tokenizer.eos_id}
    family, keys, _ = translate(config, checkpoint)
    _check_round_trip(shape, keys, checkpoint)

    parts = defaultdict(list)
    for name, source in family.sources(keys, config).items():
        if name in checkpoint.shapes:
            is_transposed = source.convert(np.empty((3, 6), np.float32)).shape == (6, 3)
            prefix = "" if name.startswith("lm_head.") else family.prefix
            parts[prefix + source.name].append(checkpoint.weight(name).T if is_transposed else checkpoint.weight(name))
    folder.mkdir()
    write_json(folder / ARCHITECTURE, config)
    for file in tokenizer.files.values():
        (folder / file.name).write_bytes(file.content)
    # GPT-2 keeps queries, keys and values side by side in one matrix.
    tensors = {name: np.ascontiguousarray(np.concatenate(parts.pop(name), axis=-1)) for name in list(parts)}
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})


def _llama_config(shape: ModelConfig) -> dict[str, Any]:
    config = {
        **{key: getattr(shape, key) for key in (*SAME_IN_LLAMA, "num_key_value_heads", "hidden_act", "rope_theta")},
        "intermediate_size": shape.inner_hidden_size,
        "head_dim": shape.key_size,
        "attention_dropout": shape.attention_probs_dropout_prob,
        "rms_norm_eps": shape.epsilon,
    }
    if shape.rope_factor != 1:
        config["rope_scaling"] = {
            "rope_type": "llama3",
            **{theirs: getattr(shape, ours) for ours, theirs in LLAMA_3_KEYS.items()},
        }
    if shape.qkv_bias and not shape.attention_output_bias:
        return {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], **config}
    biases = {"attention_bias": shape.qkv_bias, "mlp_bias": shape.mlp_bias}
    return {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **config, **biases}


def _gpt2_config(shape: ModelConfig) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{theirs: getattr(shape, ours) for ours, theirs in GPT2_KEYS.items()},
        "n_inner": shape.inner_hidden_size,
        "activation_function": shape.hidden_act,
        "resid_pdrop": shape.hidden_dropout_prob,
        "embd_pdrop": shape.hidden_dropout_prob
        if shape.embedding_dropout_prob is None
        else shape.embedding_dropout_prob,
        "attn_pdrop": shape.attention_probs_dropout_prob,
        "layer_norm_epsilon": shape.epsilon,
    }


def _check_round_trip(shape: ModelConfig, keys: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Whatever the config cannot say would be lost, and the logits would change."""
    read_back, switches = parse_architecture(keys, str(checkpoint), Findings())
    lost = shape.differences(dataclasses.replace(read_back, **switches)) if read_back else ["its sizes"]
    if lost or shape.use_role or shape.context_attention != "causal":
        raise UserError(
            f"{checkpoint} cannot be exported: "
            f"Llama and GPT-2 have no place for {some_of(lost or ['its attention or roles'])}."
        )
