"""The model's own log-probability of each token and of its likeliest rivals, before any temperature or penalty."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TokenLogprob:
    """One token, with its log-probability in nats."""

    token_id: int
    bytes: bytes
    """Its text in UTF-8. A character may be spread over several tokens."""
    logprob: float
    top_logprobs: Sequence["TokenLogprob"] = ()
    """The likeliest tokens at its place, likeliest first."""

    @property
    def token(self) -> str:
        """Its text or, as OpenAI writes a part of a character, `bytes:` and their escapes."""
        try:
            return self.bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes)

    def to_json(self) -> dict[str, Any]:
        """As in OpenAI's chat completions."""
        return self._own_fields() | {"top_logprobs": [rival._own_fields() for rival in self.top_logprobs]}

    def _own_fields(self) -> dict[str, Any]:
        return {"token": self.token, "logprob": self.logprob, "bytes": list(self.bytes)}
