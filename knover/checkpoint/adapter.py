"""A LoRA checkpoint together with its base."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from knover.checkpoint.added_tokens import GrownCheckpoint, with_token_delta
from knover.checkpoint.base import TABLES, Array, Checkpoint, Reference
from knover.common.errors import Findings, UserError
from knover.common.reading import read_json_object
from knover.common.regions import Region
from knover.config.job_options import LoraOptions
from knover.config.lora_targets import TOKEN_DELTA, weights_to_save
from knover.config.model_config import ModelConfig
from knover.runtime.quantization import is_quantizable, rounded


def is_adapter_weight(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b", TOKEN_DELTA))


class AdapterCheckpoint(Checkpoint):
    """The weights that were trained come from the LoRA checkpoint, and all the others from its base.

    With `merges`, each adapter is added into its matrix, so that a model without adapters can load the result.
    """

    def __init__(
        self, trained: Checkpoint, base: Checkpoint, merges: bool = False, quantization: str | None = None
    ) -> None:
        self.trained = trained
        self.base = base
        self.path = trained.path
        self.options = trained.options
        self.can_resume = trained.can_resume
        self.step = trained.step
        self.base_quantization = trained.base_quantization
        self.merges = merges
        self._quantization = quantization

    def merged(self, quantization: str | None = None) -> "AdapterCheckpoint":
        """With `quantization`, the adapters are added to the matrices as a base in that format rounds them."""
        return AdapterCheckpoint(self.trained, self.base, merges=True, quantization=quantization)

    @property
    def lora_options(self) -> LoraOptions:
        """The LoRA options that the adapters were trained with."""
        names = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules")
        return LoraOptions(**{name: self.options[name] for name in names})

    @property
    def token_deltas(self) -> dict[str, int]:
        """Each frozen matrix whose last tokens were trained beside the adapters, and how many tokens those are."""
        return {
            name.replace(TOKEN_DELTA, "weight"): shape[0]
            for name, shape in self.trained.shapes.items()
            if name.endswith(TOKEN_DELTA)
        }

    @property
    def has_added_tokens(self) -> bool:
        """Whether the token table has more rows than the base's."""
        return self.shapes[TABLES["vocab_size"]] != self.base.shapes[TABLES["vocab_size"]]

    def is_trained_whole(self, name: str) -> bool:
        """Whether training changed a weight other than by a low-rank adapter."""
        return name in self.trained.shapes or name in self.token_deltas

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:  # type: ignore[override]
        shapes = {**self._grown_base.shapes, **self.trained.shapes}
        if self.merges:
            return {name: shape for name, shape in shapes.items() if not is_adapter_weight(name)}
        return shapes

    def weight(self, name: str) -> Array:
        if name in self.trained.shapes:
            return self.trained.weight(name)
        weight = self._grown_base.weight(name)
        if self._quantization and is_quantizable(name, weight.shape):
            weight = rounded(weight, self._quantization)
        module, _, kind = name.rpartition(".")
        if self.merges and kind == "weight" and f"{module}.{TOKEN_DELTA}" in self.trained.shapes:
            return with_token_delta(name, weight, self.trained.weight(f"{module}.{TOKEN_DELTA}"))
        if self.merges and kind == "weight" and f"{module}.lora_a" in self.trained.shapes:
            scale: float = self.options["lora_alpha"] / self.options["lora_rank"]
            lora_a = self.trained.weight(f"{module}.lora_a")  # [inputs, rank]
            lora_b = self.trained.weight(f"{module}.lora_b")  # [rank, outputs]
            return weight + (lora_a * scale) @ lora_b
        return weight

    def weight_part(self, name: str, region: Region) -> Array:
        if name in self.trained.shapes:
            return self.trained.weight_part(name, region)
        if self.merges or self._quantization:
            return super().weight_part(name, region)
        return self._grown_base.weight_part(name, region)

    def reference(self) -> Reference:
        """The base's reference, because adapters that are trained further keep the same base."""
        return self._base_reference

    def fit_to(self, config: ModelConfig, findings: Findings) -> ModelConfig:
        return self.base.fit_to(config, findings)

    def fingerprint(self) -> list[str]:
        parts = [self._base_reference.revision, *self.trained.fingerprint(), str(self.options["lora_alpha"])]
        if self._quantization:
            parts.append(self._quantization)
        return parts

    def training_state(self) -> dict[str, Any]:
        return self.trained.training_state()

    def training_tensor(self, slot: str, name: str) -> Array | None:
        return self.trained.training_tensor(slot, name)

    def training_shape(self, slot: str, name: str) -> tuple[int, ...] | None:
        return self.trained.training_shape(slot, name)

    def training_part(self, slot: str, name: str, region: Region) -> Array:
        return self.trained.training_part(slot, name, region)

    def verified_files(self) -> set[str]:
        return self.trained.verified_files() | self.base.verified_files()

    def verify(self, for_resuming: bool) -> None:
        self.trained.verify(for_resuming)
        self.base.verify(for_resuming=False)
        expected = self.trained.base_reference
        if expected is None:
            return
        found = self._base_reference
        # Revisions of different lengths are a hub commit and the checksum of a local copy, which cannot be compared.
        if len(expected.revision) == len(found.revision) and expected.revision != found.revision:
            raise UserError(
                f"{self} was trained on other weights than {self.base} has now. "
                f"Set lora_base to the ones that were {expected.name}, at revision {expected.revision}."
            )

    @cached_property
    def _grown_base(self) -> Checkpoint:
        """The base, with room for any tokens that training added."""
        if not self.token_deltas and TABLES["vocab_size"] not in self.trained.shapes:
            return self.base
        return GrownCheckpoint(self.base, read_json_object(Path(self.options["config_path"]))["vocab_size"])

    @cached_property
    def _base_reference(self) -> Reference:
        return self.base.reference()


def frozen_weights(start: Checkpoint, options: LoraOptions, config: ModelConfig) -> set[str]:
    """The weights that a LoRA run from `start` leaves as its base has them, and so need not save."""
    names = set(start.shapes)
    if isinstance(start, AdapterCheckpoint):
        names -= set(start.trained.shapes)
    return names - weights_to_save(options.lora_modules_to_save, config, names)


def plain_weights(checkpoint: Checkpoint, quantization: str | None = None) -> Checkpoint:
    """What an export writes: the checkpoint's weights, with its adapters merged if it has any."""
    if isinstance(checkpoint, AdapterCheckpoint):
        return checkpoint.merged(quantization)
    return checkpoint
