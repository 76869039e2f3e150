"""ONNX Runtime as a back end: on a CPU it has the packed and int8 products that Paddle lacks."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from knover.backends.base import Cache, CacheIndex, Pass
from knover.checkpoint.exported import ONNX_GRAPH
from knover.config.model_config import ModelConfig
from knover.runtime.device import threads
from knover.runtime.tensors import Floats

_SPARE_STEPS = 32
_COLUMNS_BOUND_TOGETHER = 16
"""Binding every layer's cache again at each step would cost more than a few masked columns."""
_FATAL_ONLY = 4


class OnnxBackend:
    tokens_per_pass = 512

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads()
        options.enable_mem_pattern = False  # it plans memory for each shape, and ours change at every step
        options.log_severity_level = _FATAL_ONLY  # errors are raised anyway
        # Otherwise a generator's idle threads would spin on the cores that its reranker needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(folder / ONNX_GRAPH, options, providers=["CPUExecutionProvider"])
        self._inputs = {item.name for item in self._session.get_inputs()}
        self._config = config

    def cache(self, num_slots: int, columns: int, growth: int) -> Cache:
        spare = max(_SPARE_STEPS * growth, columns) if growth else 0
        return _Cache(self._session, self._config, num_slots, columns + spare, self._config.num_hidden_layers)

    def logits(self, work: Pass, cache: Cache | None = None) -> Floats:
        tokens, layout = work.tokens, work.layout
        if not isinstance(cache, _Cache):  # nothing is kept, so every layer can use the same memory
            cache = _Cache(self._session, self._config, layout.num_slots, layout.width, distinct_layers=1)
        binding = cache.bind(layout.width)
        inputs = {
            "token_ids": tokens.token_ids,
            "type_ids": tokens.type_ids,
            "pos_ids": tokens.pos_ids,
            "role_ids": np.full_like(tokens.token_ids, -1) if tokens.role_ids is None else tokens.role_ids,
            "latent_ids": work.latent_ids,
            "lines": layout.slots,
            "columns": layout.cache_positions,
            "visible": layout.dense_mask(cache.columns_bound),
            "wanted": work.wanted,
        }
        arrays = {name: np.ascontiguousarray(array) for name, array in inputs.items() if name in self._inputs}
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        logits = np.empty((len(work.wanted), self._session.get_outputs()[-1].shape[1]), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        return logits


class _Cache:
    """Columns come first, so those in use are one block of memory, and the spare ones are never touched."""

    def __init__(self, session: Any, config: ModelConfig, num_slots: int, capacity: int, distinct_layers: int) -> None:
        self.num_slots, self.capacity = num_slots, capacity
        self.columns_bound = 0
        self._binding = session.io_binding()
        self._stores: dict[str, Floats] = {}
        for kind, size in (("keys", config.key_size), ("values", config.value_size)):
            memory = np.zeros((distinct_layers, capacity, num_slots, config.num_key_value_heads, size), np.float32)
            for depth in range(config.num_hidden_layers):
                self._stores[f"{kind}.{depth}"] = memory[depth % distinct_layers]

    def bind(self, width: int) -> Any:
        columns = min(width + -width % _COLUMNS_BOUND_TOGETHER, self.capacity)
        if columns != self.columns_bound:
            self.columns_bound = columns
            for name, store in self._stores.items():
                value = onnxruntime.OrtValue.ortvalue_from_numpy(store[:columns])
                self._binding.bind_ortvalue_input(name, value)
                self._binding.bind_ortvalue_output(f"new_{name}", value)
        return self._binding

    def copy(self, index: CacheIndex, source: Cache, source_index: CacheIndex) -> None:
        assert isinstance(source, _Cache)
        for name, store in self._stores.items():
            store[index.positions, index.slots] = source._stores[name][source_index.positions, source_index.slots]
