"""What the translation of a family consists of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from knover.checkpoint.base import Array

ACTIVATIONS = {
    **{name: name for name in ("gelu", "gelu_new", "relu", "silu", "swish", "tanh", "sigmoid")},
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_fast"), "gelu_new"),
}

# Settings of every family that cannot change the logits of a text.
_HARMLESS = frozenset(
    """architectures model_type transformers_version torch_dtype dtype use_cache id2label label2id problem_type
    task_specific_params gradient_checkpointing output_past output_attentions output_hidden_states return_dict
    bos_token_id eos_token_id pad_token_id sep_token_id eos_token_ids tokenizer_class chunk_size_feed_forward
    unsloth_version unsloth_fixed is_encoder_decoder num_labels finetuning_task""".split()  # noqa: SIM905
)


class Config:
    """A config.json that remembers which keys were looked at, so that no other goes unnoticed."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.content = content
        self.problems: list[str] = []
        self._read = set(_HARMLESS)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self.content.get(key) is None else self.content[key]

    def need(self, key: str) -> Any:
        if self.get(key) is None:
            self.problems.append(f"{key} is missing")
        return self.get(key)

    def insist(self, **supported: Any) -> None:
        """Refuse any other value of settings that would change the logits."""
        for key, value in supported.items():
            if (found := self.get(key, value)) != value:
                self.refuse(key, found)

    def refuse(self, key: str, value: Any) -> None:
        self.problems.append(f"{key}={value!r} is not implemented")

    def activation(self, key: str, default: str) -> str:
        if (name := self.get(key, default)) not in ACTIVATIONS:
            self.refuse(key, name)
        return ACTIVATIONS.get(name, default)

    def ignore(self, keys: Iterable[str]) -> None:
        self._read.update(keys)

    def unread(self) -> list[str]:
        """Private keys, and those of other libraries, are left out."""
        return [key for key in self.content if key not in self._read and not key.startswith("_") and "." not in key]


class Source(NamedTuple):
    """Where one of our weights comes from."""

    name: str
    convert: Callable[[Array], Array] = lambda array: array


def transposed(name: str) -> Source:
    return Source(name, lambda array: array.T)


def module(ours: str, theirs: str, is_transposed: bool = False) -> dict[str, Source]:
    weight = transposed(f"{theirs}.weight") if is_transposed else Source(f"{theirs}.weight")
    return {f"{ours}.weight": weight, f"{ours}.bias": Source(f"{theirs}.bias")}


@dataclass(frozen=True)
class Family:
    model: str
    """Which of our models it is."""
    architecture: Callable[[Config], dict[str, Any]]
    sources: Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Source]]
    """From our architecture keys and their config. A source that the files lack is left out."""
    prefix: str
    """What a model with a head puts before the names of its body."""
    not_weights: str
    """A pattern for the other tensors that its files may have."""
