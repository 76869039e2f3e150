"""A .pdparams file as a checkpoint, with the optimiser's state from the .pdopt file beside it."""

import dataclasses
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from knover.checkpoint.base import TABLES, Array, Checkpoint, Reference, digest_of
from knover.checkpoint.pdparams import side_files
from knover.checkpoint.pdparams.architecture import POST_NORM, PRE_NORM
from knover.checkpoint.pdparams.pickle_file import PickledArray, read_pickled_dict
from knover.common.errors import Findings, UserError, some_of
from knover.config.model_config import ModelConfig

ENDING = ".pdparams"
_INTERNAL_NAMES = "StructuredToParameterName@@"
_PADDLE_NLP_PREFIX = "unified_transformer."
_TIED_OUTPUT_LAYER = "lm_head.decoder_weight"
_TOKEN_TABLE, _TYPE_TABLE = TABLES["vocab_size"], TABLES["type_vocab_size"]

# Our name for each module, by its name in Knover's dygraph branch or in PaddleNLP.
_MODULES = {
    "token_embedding": "transformer.embeddings.token",
    "type_embedding": "transformer.embeddings.token_type",
    "pos_embedding": "transformer.embeddings.position",
    "role_embedding": "transformer.embeddings.role",
    "input_norm": "transformer.before_layers.norm",
    "lm_trans_fc": "lm_head.dense",
    "lm_trans_norm": "lm_head.steps.norm",
    "lm_out_fc": "lm_head",
    "encoder.norm": "transformer.after_layers.norm",
    "embeddings.word_embeddings": "transformer.embeddings.token",
    "embeddings.token_type_embeddings": "transformer.embeddings.token_type",
    "embeddings.position_embeddings": "transformer.embeddings.position",
    "embeddings.role_embeddings": "transformer.embeddings.role",
    "lm_head.transform": "lm_head.dense",
    "lm_head.layer_norm": "lm_head.steps.norm",
}
_OUTPUT_BIASES = ("lm_logits_bias", "lm_head.decoder_bias")
_IN_A_LAYER = {
    "self_attn.q_proj": ("attention.query",),
    "self_attn.k_proj": ("attention.key",),
    "self_attn.v_proj": ("attention.value",),
    "self_attn.qkv_proj": ("attention.query", "attention.key", "attention.value"),
    "self_attn.out_proj": ("attention.output",),
    "linear1": ("mlp.up",),
    "linear2": ("mlp.down",),
}
_PRE_NORMS = {"norm1": ("before_attention.norm",), "norm2": ("before_mlp.norm",)}
_POST_NORMS = {"norm1": ("after_attention.norm",), "norm2": ("after_mlp.norm",)}
_KINDS = {"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}


class _Source(NamedTuple):
    """Where one of our weights is in the file."""

    name: str
    third: int | None
    """In a fused qkv_proj: 0 for the query, 1 for the key and 2 for the value."""


class PdparamsFile(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_pickled_dict(path)
        self._arrays = {name: value for name, value in content.items() if isinstance(value, PickledArray)}
        self._internal_names = content.get(_INTERNAL_NAMES)
        self._is_post_norm = any(name.startswith("input_norm.") for name in self._arrays)
        self._num_heads = 0
        self._sources = self._find_sources()
        self.shapes = {name: self._shape_of(source) for name, source in self._sources.items()}
        is_from_paddle_nlp = "embeddings.word_embeddings" in self._sources[_TOKEN_TABLE].name
        self.options = side_files.options_beside(path, self.table_sizes()) if is_from_paddle_nlp else {}
        self.can_resume = isinstance(self._internal_names, dict) and path.with_suffix(".pdopt").is_file()

    def fit_to(self, config: ModelConfig, findings: Findings) -> ModelConfig:
        self._num_heads = config.num_attention_heads
        if "config_path" in self.options:
            return config
        rows, width = self._arrays[self._sources[_TYPE_TABLE].name].shape
        if config.type_vocab_size and rows != config.type_vocab_size:
            # The branch's confs start models of 2 and of 3 types from one file.
            self.shapes = {**self.shapes, _TYPE_TABLE: (config.type_vocab_size, width)}
            effect = "The others are left out."
            if rows < config.type_vocab_size:
                effect = "The new ones start as the mean of the old, and need training."
            findings.warnings.append(f"{self} has {rows} token types, and the JSON {config.type_vocab_size}. {effect}")
        # The code that wrote the file never read these keys, so its JSON may lack them.
        keys = POST_NORM if self._is_post_norm else PRE_NORM
        if any(getattr(config, key) != value for key, value in keys.items()):
            findings.warnings.append(
                f"{self} has its layer norms elsewhere than the JSON says, and the weights decide. "
                f'Add "normalize_before": {str(not self._is_post_norm).lower()} to the JSON.'
            )
        return dataclasses.replace(config, **keys)

    def weight(self, name: str) -> Array:
        values = self._extract(name, self._arrays[self._sources[name].name].read())
        output_layer = self._arrays.get(_TIED_OUTPUT_LAYER) if name == _TOKEN_TABLE else None
        if output_layer and not np.array_equal(output_layer.read(), values, equal_nan=True):
            raise UserError(
                f"In {self}, {_TIED_OUTPUT_LAYER} differs from the token table, though PaddleNLP's model ties the two. "
                "Load and save the model with PaddleNLP, or download it again."
            )
        if name == _TYPE_TABLE:
            rows = self.shapes[name][0]
            means = np.repeat(values.mean(0, keepdims=True), max(rows - len(values), 0), axis=0)
            return np.concatenate([values[:rows], means])
        return values

    def stored_name(self, name: str) -> str:
        return self._sources[name].name if name in self._sources else name

    def reference(self) -> Reference:
        return Reference(str(self.path.resolve()), digest_of([self.path]))

    def training_state(self) -> dict[str, Any]:
        scheduler = self._optimizer.get("LR_Scheduler")
        step = scheduler.get("last_epoch") if isinstance(scheduler, dict) else None
        return {"step": step, "schedule_origin": 0} if isinstance(step, int) and step >= 0 else {}

    def training_tensor(self, slot: str, name: str) -> Array | None:
        """The optimiser knows a weight by Paddle's internal name, or in float16 by that of its float32 copy."""
        assert self._internal_names is not None
        internal = self._internal_names.get(self.stored_name(name))
        for key in (f"{internal}_{slot}_0", f"{internal}_fp32_master_0_{slot}_0"):
            if isinstance(stored := self._optimizer.get(key), PickledArray):
                return self._extract(name, stored.read()) if slot.startswith("moment") else stored.read().reshape(-1)
        return None

    @cached_property
    def _optimizer(self) -> dict[str, Any]:
        return read_pickled_dict(self.path.with_suffix(".pdopt"))

    def _find_sources(self) -> dict[str, _Source]:
        sources, unknown = {}, []
        for stored, array in self._arrays.items():
            names = self._our_names(stored.removeprefix(_PADDLE_NLP_PREFIX))
            for index, name in enumerate(names):
                sources[name] = _Source(stored, index if len(names) > 1 else None)
            is_float = array.dtype[1:] in ("f2", "f4", "f8", "u2")
            has_its_rank = len(array.shape) == 2 or (len(array.shape) == 1 and "embedding" not in stored)
            if stored != _TIED_OUTPUT_LAYER and not (names and is_float and has_its_rank):
                unknown.append(stored)
        if unknown or _TOKEN_TABLE not in sources or _TYPE_TABLE not in sources:
            found = f"it has {some_of(unknown, 3)}" if unknown else "it lacks the embedding tables"
            raise UserError(
                f"{self} is not a UnifiedTransformer from Knover's dygraph branch or PaddleNLP: {found}. "
                "Name another file."
            )
        return sources

    def _our_names(self, stored: str) -> list[str]:
        """The weights that an array holds: usually one, three for a fused projection, and none if it is unknown."""
        if stored in _OUTPUT_BIASES:
            return ["lm_head.bias"]
        module, _, kind = stored.rpartition(".")
        modules = [_MODULES[module]] if module in _MODULES else []
        if layer := re.fullmatch(r"encoder\.layers\.(\d+)\.(.*)", module):
            parts = _IN_A_LAYER | (_POST_NORMS if self._is_post_norm else _PRE_NORMS)
            modules = [f"transformer.layers.{layer[1]}.{part}" for part in parts.get(layer[2], ())]
        return [f"{ours}.{_KINDS[kind]}" for ours in modules if kind in _KINDS]

    def _shape_of(self, source: _Source) -> tuple[int, ...]:
        *leading, last = self._arrays[source.name].shape
        return (*leading, last if source.third is None else last // 3)

    def _extract(self, name: str, stored: Array) -> Array:
        """A fused projection's columns go head by head, and within a head: query, key, value."""
        third = self._sources[name].third
        if third is None:
            return stored
        if not self._num_heads:
            raise UserError(
                f"{self} has fused attention weights, which cannot be read without its JSON. Convert it once: "
                "training with lr=0 and max_steps=1 saves it in our format."
            )
        by_head = stored.reshape(*stored.shape[:-1], self._num_heads, 3, -1)  # [..., heads, 3, head size]
        return np.ascontiguousarray(by_head[..., third, :]).reshape(self.shapes[name])
