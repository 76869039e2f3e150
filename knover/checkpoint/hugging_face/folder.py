"""A Hugging Face folder as a checkpoint. Its weights are read, and downloaded, only when they are needed."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from knover.checkpoint.base import Array, Checkpoint, Reference, digest_of
from knover.checkpoint.hugging_face.config import translate
from knover.checkpoint.hugging_face.family import Source
from knover.checkpoint.hugging_face.hub import HubModel
from knover.common.errors import UserError
from knover.common.reading import read_json_object

_INDEX, _WEIGHTS = "model.safetensors.index.json", "model.safetensors"
_EMBEDDINGS, _HEAD = "transformer.embeddings.token.weight", "lm_head.weight"
_FLOATS = ("F64", "F32", "F16", "BF16")
_LONGEST_DEFAULT_RECORD = 2048


class _Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]

    def read(self) -> Array:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

        with safetensors.safe_open(self.file, "numpy") as file:
            array: Array = file.get_tensor(self.key)
        return array


class HuggingFaceFolder(Checkpoint):
    def __init__(self, path: Path, hub: HubModel | None = None) -> None:
        self.path = path
        self._hub = hub
        self._config = read_json_object(path / "config.json")
        self._family, self._keys, _ = translate(self._config, self)
        if not (path / "tokenizer.json").is_file():
            raise UserError(
                f"{self} has no tokenizer.json. Load its tokenizer in transformers, and save_pretrained it there."
            )
        total = min(int(self._keys["max_position_embeddings"]), _LONGEST_DEFAULT_RECORD)
        self.options = {
            "model": self._family.model,
            "config_path": str(path / "config.json"),
            "tokenizer": "HuggingFaceTokenizer",
            "vocab_path": str(path / "tokenizer.json"),
            "context_attention": self._keys.get("context_attention", "bidirectional"),
            "use_mlm": False,
            "max_src_len": total - 2 * (total // 4),
            "max_knowledge_len": total // 4,
            "max_tgt_len": total // 4,
        }

    def __str__(self) -> str:
        return self._hub.repository if self._hub else str(self.path)

    @property
    def address(self) -> str:
        return "@".join(self.reference()) if self._hub else super().address

    def reference(self) -> Reference:
        if self._hub:
            return Reference(self._hub.repository, self.path.name)
        return Reference(str(self.path.resolve()), digest_of(self._files))

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:  # type: ignore[override]
        """Tensors that we have no name for keep theirs, under the body, so that loading refuses them."""
        shapes = {
            name: source.convert(np.broadcast_to(np.float32(0), self._stored[source.name].shape)).shape
            for name, source in self._sources.items()
            if source.name in self._stored
        }
        known = {source.name for source in self._sources.values()}
        for name, stored in self._stored.items():
            if name not in known and not re.search(self._family.not_weights, name):
                shapes[f"transformer.{name}"] = stored.shape
        return shapes

    def weight(self, name: str) -> Array:
        source = self._sources[name]
        stored = self._stored[source.name]
        twin = self._stored.get(_HEAD, stored) if name == _EMBEDDINGS and self._is_tied else stored
        found = stored.read()
        if twin != stored and not np.array_equal(found, twin.read()):
            raise UserError(
                f"{self} has an {_HEAD} of its own, though its config.json ties that to the embeddings. "
                'In a copy of the folder, set "tie_word_embeddings" to false.'
            )
        return np.ascontiguousarray(source.convert(found), np.float32)

    @property
    def _is_tied(self) -> bool:
        return self._family.model == "UnifiedTransformer" and _HEAD not in self._sources

    def stored_name(self, name: str) -> str:
        if name in self._sources and not name.startswith("nsp_head."):
            return self._sources[name].name
        return name.removeprefix("transformer.")

    @cached_property
    def _sources(self) -> dict[str, Source]:
        return self._family.sources(self._keys, self._config)

    @cached_property
    def _files(self) -> list[Path]:
        names = [_WEIGHTS]
        if (self.path / _INDEX).is_file() and not (self.path / _WEIGHTS).is_file():
            listed = read_json_object(self.path / _INDEX).get("weight_map")
            names = sorted({Path(str(name)).name for name in listed.values()}) if isinstance(listed, dict) else names
        if self._hub:
            self._hub.fetch(names)
        if missing := [name for name in names if not (self.path / name).is_file()]:
            raise UserError(
                f"{self} lacks {missing[0]}. Only safetensors are read, since other formats are pickles: "
                f"{'check that the hub can be reached' if self._hub else 'download it again'}, "
                "or load the model in transformers and save_pretrained it."
            )
        return [self.path / name for name in names]

    @cached_property
    def _stored(self) -> dict[str, _Stored]:
        """By their names without the family's prefix, and in today's spelling."""
        stored = {}
        for path in self._files:
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                    found = {key: (part.get_dtype(), tuple(part.get_shape())) for key, part in slices.items()}
            except (safetensors.SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged ({error}). Download it again.") from None
            for key, (dtype, shape) in found.items():
                name = (
                    key.removeprefix(self._family.prefix)
                    .replace("Norm.gamma", "Norm.weight")
                    .replace("Norm.beta", "Norm.bias")
                )
                if dtype not in _FLOATS and not re.search(self._family.not_weights, name):
                    raise UserError(f"{path}: {key} is {dtype}. Use a model that is not quantized.")
                stored[name] = _Stored(path, key, shape)
        if self._is_tied and _HEAD in stored:  # of two tied tensors, a file may keep either
            stored.setdefault(self._sources[_EMBEDDINGS].name, stored[_HEAD])
        return stored
