"""A LoRA checkpoint together with its base."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from knover.checkpoint.base import Array, Checkpoint, Reference
from knover.checkpoint.native import NativeCheckpoint
from knover.common.errors import UserError


def is_adapter_weight(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


class AdapterCheckpoint(Checkpoint):
    """What was trained comes from the checkpoint, and the rest from the base.

    With `merges`, each adapter is added into its matrix, and a plain model can load the result.
    """

    def __init__(self, trained: NativeCheckpoint, base: Checkpoint, merges: bool = False) -> None:
        self.trained = trained
        self.base = base
        self.path = trained.path
        self.options = trained.options
        self.can_resume = trained.can_resume
        self._merges = merges

    def merged(self) -> "AdapterCheckpoint":
        return AdapterCheckpoint(self.trained, self.base, merges=True)

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:  # type: ignore[override]
        shapes = {**self.base.shapes, **self.trained.shapes}
        return {name: shape for name, shape in shapes.items() if not (self._merges and is_adapter_weight(name))}

    def weight(self, name: str) -> Array:
        weight = (self.trained if name in self.trained.shapes else self.base).weight(name)
        module, _, kind = name.rpartition(".")
        if self._merges and kind == "weight" and f"{module}.lora_a" in self.trained.shapes:
            scale: float = self.options["lora_alpha"] / self.options["lora_rank"]
            return weight + (self.trained.weight(f"{module}.lora_a") * scale) @ self.trained.weight(f"{module}.lora_b")
        return weight

    def reference(self) -> Reference:
        """Training on from here keeps the same base."""
        return self._base_reference

    def fingerprint(self) -> list[str]:
        return [self._base_reference.revision, *self.trained.fingerprint(), str(self.options["lora_alpha"])]

    def training_state(self) -> dict[str, Any]:
        return self.trained.training_state()

    def training_tensor(self, slot: str, name: str) -> Array | None:
        return self.trained.training_tensor(slot, name)

    def verify(self, for_resuming: bool) -> None:
        self.trained.verify(for_resuming)
        self.base.verify(for_resuming=False)
        expected, found = self.trained.base, self._base_reference
        # A commit and a checksum cannot be compared: that is a hub model, and a copy that the user named in lora_base.
        if expected and len(expected.revision) == len(found.revision) and expected.revision != found.revision:
            raise UserError(
                f"{self} was trained on other weights than {self.base} has now. "
                f"Set lora_base to the ones that were {expected.name}, at revision {expected.revision}."
            )

    @cached_property
    def _base_reference(self) -> Reference:
        return self.base.reference()
