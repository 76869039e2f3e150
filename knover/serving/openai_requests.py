"""The fields that chat completions and completions share, and the decoding options that they come to."""

import dataclasses
import secrets
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from knover.common.errors import did_you_mean
from knover.config.decoding_options import DecodingOptions
from knover.config.options import Options
from knover.decoding.controls import stop_texts
from knover.decoding.overrides import overrides
from knover.serving.errors import APIError
from knover.serving.options import ServerOptions
from knover.serving.request_body import check_limit

_LONGEST_STOP = 256
_MOST_BIASES = 1024
_RESPONSE_FORMATS = ("text", "json_object", "json_schema")
# Fields about the client, billing, storage or speed. They ask nothing of the model.
_WITHOUT_EFFECT = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


class OpenAIRequest(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {}
    """OpenAI's fields that cannot be honoured here, each with the values that ask for nothing."""

    model: str | None = None

    def check_other_fields(self) -> None:
        """A field that is not known is refused, so that a misspelt one is not ignored."""
        for name, value in (self.model_extra or {}).items():
            if value is None or name in _WITHOUT_EFFECT or value in self.UNSUPPORTED.get(name, ()):
                continue
            message = f"{name[:60]!a} is not supported. Leave it out."
            if name in self.UNSUPPORTED:
                raise APIError(400, "unsupported_parameter", message, name)
            hint = did_you_mean(name[:60], type(self).model_fields)
            raise APIError(400, "unknown_parameter", message + hint, name[:60])


class SamplingRequest(OpenAIRequest):
    MOST_STOPS: ClassVar[int] = 4

    n: int | None = Field(None, ge=1)
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    # The rest are not OpenAI's, but other servers have them too.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    min_tokens: int | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    ignore_eos: bool | None = None
    # Plato's.
    latent_id: int | None = Field(None, ge=0)

    @property
    def includes_usage(self) -> bool:
        return bool((self.stream_options or {}).get("include_usage"))

    def stop_texts(self) -> tuple[str, ...]:
        texts = stop_texts(self.stop)
        check_limit("stop", len(texts), "texts", self.MOST_STOPS)
        check_limit("stop", max(map(len, texts), default=0), "characters", _LONGEST_STOP)
        return texts

    def decoding(self, options: Options, max_tokens: int | None, **own: Any) -> DecodingOptions:
        """What the request leaves out is as the conf has it. `own` has the options from one route's own fields."""
        if self.response_format and self.response_format.get("type") not in _RESPONSE_FORMATS:
            message = f'response_format: expected its "type" to be one of {", ".join(_RESPONSE_FORMATS)}.'
            raise APIError(400, "invalid_value", message, "response_format")
        check_limit("logit_bias", len(self.logit_bias or ()), "tokens", _MOST_BIASES)
        seed = self.seed
        if seed is None and not options.is_given("generate_seed"):
            seed = secrets.randbits(63)
        given = {
            "generate_seed": seed,
            "max_tokens": max_tokens and min(max_tokens, options.of(ServerOptions).max_request_tokens),
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "min_p": self.min_p,
            "min_tokens": self.min_tokens,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": self.logit_bias,
            "ignore_eos": self.ignore_eos,
            "latent_id": self.latent_id,
            "response_format": self.response_format or None,
        }
        stated, implied = overrides(given | own, options.decoding)
        return dataclasses.replace(options.decoding, **implied | stated)
