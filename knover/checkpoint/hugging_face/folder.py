"""A Hugging Face folder as a checkpoint. Its weights are read, and downloaded, only when they are needed."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from knover.checkpoint.base import TABLES, Array, Checkpoint, Reference, digest_of
from knover.checkpoint.families.family import HubTensor
from knover.checkpoint.families.table import translate
from knover.checkpoint.hugging_face.hub import HubModel
from knover.checkpoint.hugging_face.sentence_transformers import read_embedding_options, read_modules
from knover.checkpoint.hugging_face.tensor_files import (
    FLOAT_TYPES,
    WEIGHTS,
    WEIGHTS_INDEX,
    StoredTensor,
    list_tensors,
    placeholder,
)
from knover.common.errors import UserError
from knover.common.reading import read_json_object
from knover.config.model_config import ModelConfig
from knover.data.tokenizers.tokenizer_json import find_vocabulary

_TOKEN_TABLE, _OUTPUT_LAYER = TABLES["vocab_size"], "lm_head.weight"


class HuggingFaceFolder(Checkpoint):
    def __init__(self, path: Path, hub: HubModel | None = None) -> None:
        self.path = path
        self._hub = hub
        self.hub_config = read_json_object(path / "config.json")
        self._translation = translate(self.hub_config, self)
        self.family = self._translation.family
        vocabulary = find_vocabulary(path)
        if not vocabulary:
            raise UserError(
                f"{self} has no tokenizer.json, and no vocab.json with merges.txt. "
                "Load its tokenizer in transformers, and save_pretrained it there."
            )
        self.options = {
            **self.family.model_options(self.hub_config),
            "config_path": str(path / "config.json"),
            "tokenizer": "HuggingFaceTokenizer",
            "vocab_path": str(vocabulary),
            "context_attention": "bidirectional" if self.family.is_encoder else "causal",
            "use_mlm": False,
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
    def config(self) -> ModelConfig:
        return self._translation.model_config(self)

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:  # type: ignore[override]
        shapes = {}
        for name, tensor in self._tensors.items():
            if tensor.name in self._stored:
                shapes[name] = tensor.from_hub(placeholder(self._stored[tensor.name].shape)).shape
        # A tensor that we have no place for is listed as a part of the transformer, so that loading refuses it.
        known = {tensor.name for tensor in self._tensors.values()}
        for name, stored in self._stored.items():
            if name not in known and not self.family.is_ignored(name, self.hub_config):
                shapes[f"transformer.{name}"] = stored.shape
        return shapes

    def weight(self, name: str) -> Array:
        tensor = self._tensors[name]
        stored = self._stored[tensor.name]
        values = stored.read()
        if name == _TOKEN_TABLE and self.is_tied:
            output_layer = self._stored.get(_OUTPUT_LAYER, stored)
            if output_layer != stored and not np.array_equal(values, output_layer.read()):
                raise UserError(
                    f"{self} has an {_OUTPUT_LAYER} of its own, though its config.json ties that to the embeddings. "
                    'In a copy of the folder, set "tie_word_embeddings" to false.'
                )
        if tensor.conversion:  # its arithmetic must not be rounded to the stored type
            values = values.astype(np.float32)
        return np.ascontiguousarray(tensor.from_hub(values), np.float32)

    def stored_name(self, name: str) -> str:
        if name in self._tensors and not name.startswith(("nsp_head.", "cls_head.")):
            return self._tensors[name].name
        return name.removeprefix("transformer.")

    @property
    def inference_options(self) -> dict[str, Any]:
        """A sentence encoder runs as one. Training makes a reranker of it instead, unless the conf sets `model`."""
        is_sentence_encoder = any(kind == "Pooling" for kind, _ in read_modules(self.path))
        return {"model": "SentenceEncoder"} if is_sentence_encoder else {}

    def embedding_options(self) -> dict[str, Any]:
        """What sentence-transformers has saved of its pooling and prompts, if anything."""
        return read_embedding_options(self.path, self._hub)

    @property
    def is_tied(self) -> bool:
        """Whether the model has an output layer that is its token table."""
        return not self.family.is_encoder and self.config.weight_sharing

    @cached_property
    def _tensors(self) -> dict[str, HubTensor]:
        return self.family.tensors(self.config, self.hub_config)

    @cached_property
    def _files(self) -> list[Path]:
        names = [WEIGHTS]
        if (self.path / WEIGHTS_INDEX).is_file() and not (self.path / WEIGHTS).is_file():
            weight_map = read_json_object(self.path / WEIGHTS_INDEX).get("weight_map")
            if isinstance(weight_map, dict):
                names = sorted({Path(str(name)).name for name in weight_map.values()})
        if self._hub:
            self._hub.fetch(names)
        if missing := [name for name in names if not (self.path / name).is_file()]:
            remedy = "check that the hub can be reached" if self._hub else "download it again"
            raise UserError(
                f"{self} lacks {missing[0]}. Only safetensors are read, since other formats are pickles: "
                f"{remedy}, or load the model in transformers and save_pretrained it."
            )
        return [self.path / name for name in names]

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        """The files' tensors, by their names without the family's prefix."""
        stored = {}
        for tensor in list_tensors(self._files):
            name = tensor.key.removeprefix(self.family.body_prefix)
            name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")  # the first BERTs'
            if tensor.dtype not in FLOAT_TYPES and not self.family.is_ignored(name, self.hub_config):
                raise UserError(f"{tensor.file}: {tensor.key} is {tensor.dtype}. Use a model that is not quantized.")
            stored[name] = tensor
        if self.is_tied and _OUTPUT_LAYER in stored:  # of two tied tensors, a file may keep either
            stored.setdefault(self._tensors[_TOKEN_TABLE].name, stored[_OUTPUT_LAYER])
        return stored
