"""What a family must provide. Its module has a subclass of `Family`, and table.py lists it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from knover.checkpoint.base import Array
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig

Json = dict[str, Any]


class Conversion(NamedTuple):
    """A change of a weight's values, and its inverse. Both work on our layout, [inputs, outputs]."""

    from_hub: Callable[[Array], Array]
    to_hub: Callable[[Array], Array]


@dataclass(frozen=True)
class HubTensor:
    """Where one of our weights lies in a hub model's files."""

    name: str
    """Without the family's `body_prefix`."""
    is_transposed: bool = False
    """torch's linear layers are [outputs, inputs], and ours are [inputs, outputs]."""
    outputs: slice | None = None
    """Which outputs are ours, where the tensor joins several of our weights, such as query, key and value."""
    conversion: Conversion | None = None
    is_in_head: bool = False
    """It belongs to a task's head, so its name takes no `body_prefix`."""

    def from_hub(self, tensor: Array) -> Array:
        if self.is_transposed:
            tensor = tensor.T
        if self.outputs:
            tensor = tensor[..., self.outputs]
        if self.conversion:
            tensor = self.conversion.from_hub(tensor)
        return tensor


def layer(ours: str, theirs: str, **details: Any) -> dict[str, HubTensor]:
    """The weight and the bias of a layer. `details` are the fields of HubTensor."""
    return {f"{ours}.{kind}": HubTensor(f"{theirs}.{kind}", **details) for kind in ("weight", "bias")}


def linear(ours: str, theirs: str, **details: Any) -> dict[str, HubTensor]:
    """The weight and the bias of a torch.nn.Linear."""
    return layer(ours, theirs, is_transposed=True, **details)


class Family(ABC):
    model_type: ClassVar[str]
    class_prefix: ClassVar[str]
    """How the names of its classes in transformers begin, such as `Llama`."""
    body_prefix: ClassVar[str]
    """What a model with a head puts before the names of the other weights."""
    ignored_tensors: ClassVar[str]
    """A pattern for the tensors in its files that are not needed: buffers, copies of tied weights, other heads."""
    defaults: ClassVar[Json] = {}
    """The values that transformers gives to the keys that a config.json leaves out."""
    is_encoder: ClassVar[bool] = False

    gguf_architecture: ClassVar[str] = ""
    """Its name in llama.cpp. Empty if export_gguf cannot write it."""
    gguf_interleaves_rope: ClassVar[bool] = False
    """llama.cpp rotates pairs of neighbouring coordinates, not the two halves of a head."""
    gguf_has_windows: ClassVar[bool] = False
    """llama.cpp applies its sliding windows."""
    gguf_activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    """Our names for the one activation that llama.cpp gives it."""

    @abstractmethod
    def read_config(self, hub: HubConfig) -> Json:
        """The keys of our ModelConfig."""

    @abstractmethod
    def write_config(self, config: ModelConfig, hub: Json) -> None:
        """Add the family's keys to `hub`, a config.json that already has its special token ids and its labels."""

    @abstractmethod
    def tensors(self, config: ModelConfig, hub: Mapping[str, Any]) -> dict[str, HubTensor]:
        """By our names. It may list weights that a model does not have, such as biases.

        Weights that share a tensor are listed in the order of their outputs.
        """

    def class_name(self) -> str:
        """The class in transformers that an export is loaded as."""
        return self.class_prefix + ("ForSequenceClassification" if self.is_encoder else "ForCausalLM")

    def model_options(self, hub: Mapping[str, Any]) -> Json:
        """The options that say which of our models it is."""
        return {"model": "UnifiedTransformer"}

    def is_ignored(self, name: str, hub: Mapping[str, Any]) -> bool:
        """Whether a tensor in a model's files is not needed. `name` lacks the `body_prefix`."""
        return bool(re.search(self.ignored_tensors, name))

    def full_name(self, tensor: HubTensor) -> str:
        return tensor.name if tensor.is_in_head else self.body_prefix + tensor.name

    def gguf_differences(self, config: ModelConfig) -> list[str]:
        """The config's keys that llama.cpp would not follow, because it has fixed values for this family."""
        return []
