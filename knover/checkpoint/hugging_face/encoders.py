"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT, as NSPModel."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from knover.checkpoint.base import Array
from knover.checkpoint.hugging_face.family import Config, Family, Source, module

_SAME = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "max_position_embeddings")
_BERT_LAYER = {
    **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attention.output": "attention.output.dense",
    "after_attention.norm": "attention.output.LayerNorm",
    "mlp.up": "intermediate.dense",
    "mlp.down": "output.dense",
    "after_mlp.norm": "output.LayerNorm",
}
_DISTILBERT_LAYER = {
    **{f"attention.{name}": f"attention.{name[0]}_lin" for name in ("query", "key", "value")},
    "attention.output": "attention.out_lin",
    "after_attention.norm": "sa_layer_norm",
    "mlp.up": "ffn.lin1",
    "mlp.down": "ffn.lin2",
    "after_mlp.norm": "output_layer_norm",
}


def _bert(config: Config) -> dict[str, Any]:
    config.insist(quantization_config=None, auto_map=None, position_embedding_type="absolute")
    config.insist(is_decoder=False, add_cross_attention=False, tie_word_embeddings=True)
    config.ignore(
        key for key in config.content if key.startswith(("pooler_", "sbert_", "sentence_", "classifier_", "direct"))
    )
    return {
        **{key: config.need(key) for key in _SAME},
        "inner_hidden_size": config.need("intermediate_size"),
        "type_vocab_size": max(config.get("type_vocab_size", 2), 2),
        "hidden_act": config.activation("hidden_act", "gelu"),
        "hidden_dropout_prob": config.get("hidden_dropout_prob", 0.1),
        "attention_probs_dropout_prob": config.get("attention_probs_dropout_prob", 0.1),
        "initializer_range": config.get("initializer_range", 0.02),
        "epsilon": config.get("layer_norm_eps", 1e-12),
    }


def _roberta(config: Config) -> dict[str, Any]:
    keys = _bert(config)
    return keys | {"max_position_embeddings": (keys["max_position_embeddings"] or 0) - _first_position(config.content)}


def _distilbert(config: Config) -> dict[str, Any]:
    config.insist(quantization_config=None, auto_map=None, tie_word_embeddings=True)
    config.ignore(("qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds", "tie_weights_"))
    sizes = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "inner_hidden_size": "hidden_dim",
    }
    return {
        **{ours: config.need(theirs) for ours, theirs in sizes.items()},
        **{key: config.need(key) for key in ("vocab_size", "max_position_embeddings")},
        "type_vocab_size": 0,
        "hidden_act": config.activation("activation", "gelu"),
        "hidden_dropout_prob": config.get("dropout", 0.1),
        "attention_probs_dropout_prob": config.get("attention_dropout", 0.1),
        "initializer_range": config.get("initializer_range", 0.02),
        "epsilon": 1e-12,
    }


def _first_position(config: Mapping[str, Any]) -> int:
    """RoBERTa counts positions from just after its padding id."""
    return int(config.get("pad_token_id", 1)) + 1 if "roberta" in config["model_type"] else 0


def _body(
    keys: Mapping[str, Any], config: Mapping[str, Any], layers: str, modules: Mapping[str, str]
) -> dict[str, Source]:
    first = _first_position(config)
    sources = {
        "transformer.embeddings.token.weight": Source("embeddings.word_embeddings.weight"),
        "transformer.embeddings.position.weight": Source(
            "embeddings.position_embeddings.weight", lambda rows: rows[first:]
        ),
        "transformer.embeddings.token_type.weight": Source(
            "embeddings.token_type_embeddings.weight", _at_least_two_rows
        ),
        **module("transformer.before_layers.norm", "embeddings.LayerNorm"),
    }
    for index in range(keys["num_hidden_layers"]):
        for ours, theirs in modules.items():
            sources |= module(
                f"transformer.layers.{index}.{ours}", f"{layers}.{index}.{theirs}", not ours.endswith("norm")
            )
    return sources


def _masked_head(dense: str, norm: str, bias: str) -> dict[str, Source]:
    return (
        module("lm_head.dense", dense, is_transposed=True)
        | module("lm_head.steps.norm", norm)
        | {"lm_head.bias": Source(bias)}
    )


def _bert_sources(keys: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Source]:
    transform = "cls.predictions.transform"
    sources = _body(keys, config, "encoder.layer", _BERT_LAYER) | module(
        "nsp_head.pooler", "pooler.dense", is_transposed=True
    )
    sources |= _masked_head(f"{transform}.dense", f"{transform}.LayerNorm", "cls.predictions.bias")
    # A cross-encoder has one logit for "fits". BERT's own next-sentence head has "fits" first, and we have it second.
    is_cross_encoder = len(config.get("id2label") or ()) == 1
    theirs, convert = ("classifier", _after_a_zero) if is_cross_encoder else ("cls.seq_relationship", _swapped)
    return sources | {f"nsp_head.classifier.{kind}": Source(f"{theirs}.{kind}", convert) for kind in ("weight", "bias")}


def _roberta_sources(keys: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Source]:
    sources = _body(keys, config, "encoder.layer", _BERT_LAYER) | module(
        "nsp_head.pooler", "pooler.dense", is_transposed=True
    )
    return sources | _masked_head("lm_head.dense", "lm_head.layer_norm", "lm_head.bias")


def _distilbert_sources(keys: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Source]:
    body = _body(keys, config, "transformer.layer", _DISTILBERT_LAYER)
    return body | _masked_head("vocab_transform", "vocab_layer_norm", "vocab_projector.bias")


def _at_least_two_rows(rows: Array) -> Array:
    return rows if len(rows) > 1 else np.repeat(rows, 2, axis=0)


def _after_a_zero(by_class: Array) -> Array:
    return np.concatenate([np.zeros_like(by_class), by_class]).T


def _swapped(by_class: Array) -> Array:
    return by_class[::-1].T


# Copies of tied weights, and the heads of other tasks.
_EXTRAS = r"_ids$|decoder\.|^vocab_projector\.|classifier\.|^qa_outputs\."
ENCODERS = {
    "bert": Family("NSPModel", _bert, _bert_sources, "bert.", _EXTRAS),
    "roberta": Family("NSPModel", _roberta, _roberta_sources, "roberta.", _EXTRAS),
    "xlm-roberta": Family("NSPModel", _roberta, _roberta_sources, "roberta.", _EXTRAS),
    "distilbert": Family("NSPModel", _distilbert, _distilbert_sources, "distilbert.", _EXTRAS),
}
