"""The architecture JSON of Knover's dygraph branch and of PaddleNLP, in the keys that we read."""

from collections.abc import Mapping
from typing import Any

from knover.common.errors import UserError

PRE_NORM: dict[str, Any] = {"pre_encoder_cmd": "d", "preprocess_cmd": "n", "postprocess_cmd": "da"}
POST_NORM: dict[str, Any] = {"pre_encoder_cmd": "nd", "preprocess_cmd": "", "postprocess_cmd": "dan"}

# The defaults of PaddleNLP's UnifiedTransformerConfig.
_PADDLE_NLP_KEYS = {
    "vocab_size": 30004,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "role_type_size": None,
    "initializer_range": 0.02,
}


def in_our_keys(content: Mapping[str, Any], source: str) -> dict[str, Any]:
    """A JSON of any other kind is returned as it is."""
    if content.get("model_type") == "unified_transformer" or "UnifiedTransformer" in str(content.get("init_class")):
        return _from_paddle_nlp(content, source)
    keys = dict(content)
    if "model_type" in keys:  # a model from Hugging Face
        return keys
    keys.pop("fuse_qkv", None)  # it changes how the weights are stored, and they show that themselves
    if "normalize_before" in keys:
        keys |= PRE_NORM if _normalizes_before(keys.pop("normalize_before"), source) else POST_NORM
    return keys


def _from_paddle_nlp(content: Mapping[str, Any], source: str) -> dict[str, Any]:
    # The older model_config.json records the call that made the model, whose one argument is the transformer.
    arguments = content.get("init_args")
    nested = arguments[0] if isinstance(arguments, list) and arguments else content.get("unified_transformer")
    given = nested if isinstance(nested, dict) else content
    if not _normalizes_before(given.get("normalize_before", True), source):
        raise UserError(
            f"{source}: PaddleNLP's normalize_before=false has a closing norm that no architecture here has. "
            "Use a model with normalize_before=true, as all the published ones are."
        )
    keys = {name: given.get(name, default) for name, default in _PADDLE_NLP_KEYS.items()}
    keys["inner_hidden_size"] = keys.pop("intermediate_size")
    return keys | PRE_NORM


def _normalizes_before(value: object, source: str) -> bool:
    if value not in (True, False):
        raise UserError(f"{source}, normalize_before: expected true or false, without quotes.")
    return bool(value)
