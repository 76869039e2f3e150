"""Reading a config.json from the hub, so that no setting is overlooked."""

from collections.abc import Mapping
from typing import Any

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_new",
    "gelu_fast": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "relu": "relu",
    "sigmoid": "sigmoid",
    "silu": "silu",
    "swish": "swish",
    "tanh": "tanh",
}

# Settings of every family that cannot change the logits of a text.
_HARMLESS_KEYS = frozenset(
    """architectures model_type transformers_version torch_dtype dtype use_cache id2label label2id problem_type
    task_specific_params gradient_checkpointing output_past output_attentions output_hidden_states return_dict
    bos_token_id eos_token_id pad_token_id sep_token_id eos_token_ids tokenizer_class chunk_size_feed_forward
    unsloth_version unsloth_fixed is_encoder_decoder num_labels finetuning_task
    cache_implementation""".split()  # noqa: SIM905
)


class HubConfig:
    """Remembers which keys were read, and gathers the settings that we cannot honour in `problems`."""

    def __init__(self, content: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        """`defaults` are the values that transformers gives to the keys that the file leaves out."""
        self.content = content
        self.problems: list[str] = []
        self._values = {**(defaults or {}), **content}
        self._read = set(_HARMLESS_KEYS)

    def get(self, key: str, if_null: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(key)
        return if_null if value is None else value

    def require(self, key: str) -> Any:
        """Raises KeyError if the key is missing or null."""
        value = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def expect(self, **supported: Any) -> None:
        """Refuse any other value of these settings, because it would change the logits."""
        for key, value in supported.items():
            found = self.get(key, value)
            if found != value:
                self.refuse(key, found)

    def refuse(self, key: str, value: Any) -> None:
        self.problems.append(f"{key}={value!r} is not implemented")

    def activation(self, key: str) -> str:
        """Our name for the activation that a key names."""
        name = self.require(key)
        if name not in _ACTIVATIONS:
            self.refuse(key, name)
        return _ACTIVATIONS.get(name, "gelu")

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def ignore_prefixes(self, *prefixes: str) -> None:
        self._read.update(key for key in self.content if key.startswith(prefixes))

    def unread_keys(self) -> list[str]:
        """Leaves out private keys, and those of other libraries, such as `transformers.js_config`."""
        return [key for key in self.content if key not in self._read and not key.startswith("_") and "." not in key]
