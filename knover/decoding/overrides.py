"""One call's changes to the decoding options, under our names or OpenAI's. The server and the Python API share this."""

import json
from collections.abc import Mapping
from typing import Any

from knover.config.decoding_options import DecodingOptions

OPENAI_NAMES = {
    "max_tokens": "max_dec_len",
    "max_completion_tokens": "max_dec_len",
    "min_tokens": "min_dec_len",
    "top_k": "topk",
    "top_p": "topp",
}
JSON_OPTIONS = ("logit_bias", "response_format", "tools", "tool_choice", "stop", "chat_template_kwargs")

_LOWEST_TEMPERATURE = 1e-3
_PLAIN_GREEDY = {
    "decoding_strategy": "topk_sampling",
    "temperature": 0.0,
    "num_samples": 1,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "ngram_blocking": 0,
}


def as_option_value(value: object) -> object:
    """A dict or a list as JSON text. A pydantic model's class stands for its schema."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    if isinstance(value, list | tuple):
        return json.dumps(value) if value else ""
    return value


def overrides(given: Mapping[str, Any], usual: DecodingOptions) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that a call sets, by our names, and the further changes to `usual` that follow from them.

    A value of None is not given.
    """
    given = {name: value for name, value in given.items() if value is not None}
    stated = {
        OPENAI_NAMES.get(name, name): as_option_value(value) if name in JSON_OPTIONS else value
        for name, value in given.items()
    }
    implied: dict[str, Any] = {}
    if given.get("top_logprobs"):
        implied["logprobs"] = True

    if _asks_for_greedy(given):
        for name in ("topk", "topp", "min_p", "temperature"):  # none of them can change the likeliest token
            stated.pop(name, None)
        return stated, implied | _PLAIN_GREEDY

    has_top_k = given.get("top_k") not in (None, 0, -1)  # clients send 0 or -1 for no limit
    if "top_k" in given and not has_top_k:
        del stated["topk"]
    if "top_p" in given:
        implied["decoding_strategy"] = "topk_topp_sampling" if "topk" in stated else "topp_sampling"
    elif has_top_k:
        keeps_top_p = "topp" in usual.decoding_strategy or "topp" in stated
        implied["decoding_strategy"] = "topk_topp_sampling" if keeps_top_p else "topk_sampling"
    elif "top_k" in given or (given.get("min_p") and usual.decoding_strategy == "beam_search"):
        implied["decoding_strategy"] = "topp_sampling"
        if "topp" not in usual.decoding_strategy:
            implied["topp"] = 1.0
    return stated, implied


def _asks_for_greedy(given: Mapping[str, Any]) -> bool:
    temperature = given.get("temperature")
    return given.get("top_p") == 0 or (isinstance(temperature, int | float) and 0 <= temperature < _LOWEST_TEMPERATURE)
