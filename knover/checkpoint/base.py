"""What any checkpoint offers, whatever its format. Opening one does not import Paddle."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knover.common.errors import Findings
from knover.common.regions import Region, slices
from knover.config.model_config import ModelConfig

Array = NDArray[np.float32]

OPTIMIZER_SLOTS = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")
# The weight of each embedding table, by the architecture key that gives its number of rows.
TABLES = {
    "vocab_size": "transformer.embeddings.token.weight",
    "max_position_embeddings": "transformer.embeddings.position.weight",
    "type_vocab_size": "transformer.embeddings.token_type.weight",
    "role_type_size": "transformer.embeddings.role.weight",
}
# Each weight that has an entry for every token, and the axis that counts them.
VOCAB_AXES = {
    TABLES["vocab_size"]: 0,
    "lm_head.weight": 1,
    "lm_head.bias": 0,
    "bow_head.weight": 1,
    "bow_head.bias": 0,
}
SELECTOR = "selector."
"""PlatoKAG has a second transformer, whose weights have this in front of their names."""


class Reference(NamedTuple):
    """How a LoRA checkpoint names its base."""

    name: str
    """A name on the hub, or an absolute path."""
    revision: str
    """The hub's commit, or a SHA-256 of the weights."""


class Checkpoint(ABC):
    path: Path
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of each weight, by our name for it."""
    options: Mapping[str, Any]
    """The option values that it records, including the paths of its own tokenizer and architecture JSON."""
    can_resume: bool = False
    step: int = 0
    base_reference: Reference | None = None
    """For a LoRA checkpoint: the frozen model that its adapters were trained on."""
    base_quantization: str | None = None
    """For a LoRA checkpoint: int8 or nf4, if the frozen model was quantised in training."""

    def __str__(self) -> str:
        return str(self.path)

    @abstractmethod
    def weight(self, name: str) -> Array:
        """Read one weight, in float32. A matrix is [inputs, outputs]."""

    def weight_part(self, name: str, region: Region) -> Array:
        """The part of a weight that a rank holds. Only our own format can avoid reading the rest."""
        return np.ascontiguousarray(self.weight(name)[slices(region)])

    @abstractmethod
    def reference(self) -> Reference:
        """What a LoRA checkpoint that is trained from this one records as its base."""

    def fit_to(self, config: ModelConfig, findings: Findings) -> ModelConfig:
        """Told of the job's architecture before any weight is read. Returns it with any keys that the format fixes."""
        return config

    def fingerprint(self) -> list[str]:
        """A cache key: two checkpoints with different weights have different fingerprints."""
        return [self.reference().revision]

    @property
    def address(self) -> str:
        """A value of init_params that gives these weights again."""
        return str(self.path.absolute())

    def training_state(self) -> dict[str, Any]:
        """The step, and whatever else the format keeps of a run's progress."""
        return {}

    def training_tensor(self, slot: str, name: str) -> Array | None:
        """A weight's optimiser slot, or its value before averaging (slot `weight`)."""
        return None

    def training_shape(self, slot: str, name: str) -> tuple[int, ...] | None:
        tensor = self.training_tensor(slot, name)
        return None if tensor is None else tensor.shape

    def training_part(self, slot: str, name: str, region: Region) -> Array:
        """A part of a training tensor that the checkpoint has."""
        tensor = self.training_tensor(slot, name)
        assert tensor is not None
        return np.ascontiguousarray(tensor[slices(region)])

    def verify(self, for_resuming: bool) -> None:  # noqa: B027
        """Where the format has checksums, raise UserError if a file that will be read is damaged."""

    def verified_files(self) -> set[str]:
        """The checksum and path of each file that this process has found sound."""
        return set()

    def table_sizes(self) -> dict[str, Any]:
        """The architecture keys that the embedding tables reveal."""
        sizes = {key: self.shapes[name][0] for key, name in TABLES.items() if self.shapes.get(name)}
        if "vocab_size" in sizes:
            sizes["emb_size"] = self.shapes[TABLES["vocab_size"]][-1]
        return sizes

    def stored_name(self, name: str) -> str:
        """The name of a weight in the checkpoint's own files, for messages."""
        return name


def digest_of(paths: Iterable[Path]) -> str:
    """The SHA-256 of the files' contents, one after the other."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
