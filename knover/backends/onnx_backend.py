"""ONNX Runtime as a back end: on a CPU it has the packed and int8 products that Paddle lacks."""

import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from knover.backends.base import Cache, CacheIndex, Pass, cache_values_per_token
from knover.backends.compiled.library import Kernels, set_num_threads
from knover.checkpoint.exported import ONNX_GRAPH
from knover.config.model_config import ModelConfig
from knover.data.batch import NO_LATENT, Ints
from knover.runtime.device import threads
from knover.runtime.tensors import Floats

_SPARE_STEPS = 32
_BINDING_STEP = 16
"""Binding every layer's cache again at each step would cost more than a few masked positions."""
_FATAL_ONLY = 4
_MOST_BYTES_IN_HUGE_PAGES = 64 * 2**20


class OnnxBackend:
    tokens_per_pass = 512
    is_on_gpu = False
    is_paddle = False

    def __init__(self, folder: Path, config: ModelConfig, kernels: Kernels | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads()
        options.enable_mem_pattern = False  # it plans memory for each shape, and ours change at every step
        options.log_severity_level = _FATAL_ONLY  # errors are raised anyway
        # Otherwise a generator's idle threads would spin on the cores that its reranker needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if kernels:
            set_num_threads(kernels, threads())
            options.register_custom_ops_library(str(kernels.library))
        self._session = onnxruntime.InferenceSession(folder / ONNX_GRAPH, options, providers=["CPUExecutionProvider"])
        self._input_names = {item.name for item in self._session.get_inputs()}
        self._num_outputs = self._session.get_outputs()[-1].shape[1]
        self._config = config
        self.cache_bytes_per_token = 4 * cache_values_per_token(config)

    def cache(self, num_slots: int, length: int, growth: int) -> Cache:
        spare = max(_SPARE_STEPS * growth, length) if growth else 0
        return _Cache(self._session, self._config, num_slots, length + spare)

    def logits(self, inputs: Pass, cache: Cache | None = None) -> Floats:
        layout = inputs.layout
        is_chunked = layout.width > self.tokens_per_pass and layout.is_causal and not len(inputs.latent_ids)
        if not isinstance(cache, _Cache):
            cache = _Cache(self._session, self._config, layout.num_slots, layout.width, is_scratch=not is_chunked)
        lengths = None
        if "sequence_lengths" in self._input_names:
            lengths = layout.sequence_lengths(np.pad(inputs.tokens.pos_ids, (0, len(inputs.latent_ids))))
        if is_chunked:
            return self._run_in_chunks(inputs, lengths, cache)
        return self._run(inputs, lengths, cache)

    def next_token_logits(self, inputs: Pass, cache: Cache) -> Floats:
        return self.logits(inputs, cache)

    def _run_in_chunks(self, inputs: Pass, sequence_lengths: Ints | None, cache: "_Cache") -> Floats:
        """Chunked prefill. The graph holds all the scores of a pass, so a long prompt would take quadratic memory."""
        logits = np.empty((len(inputs.wanted), self._num_outputs), np.float32)
        num_tokens = len(inputs.tokens.token_ids)
        for start in range(0, num_tokens, self.tokens_per_pass):
            chunk = np.arange(start, min(start + self.tokens_per_pass, num_tokens))
            is_in_chunk = (inputs.wanted >= start) & (inputs.wanted <= chunk[-1])
            wanted = inputs.wanted[is_in_chunk] - start
            at_least_one = wanted if len(wanted) else np.zeros(1, np.int64)  # the graph needs one
            part = Pass(inputs.tokens.at(chunk), inputs.layout.only(chunk), at_least_one)
            lengths = None if sequence_lengths is None else sequence_lengths[chunk]
            logits[is_in_chunk] = self._run(part, lengths, cache)[: len(wanted)]
        return logits

    def _run(self, inputs: Pass, sequence_lengths: Ints | None, cache: "_Cache") -> Floats:
        tokens, layout = inputs.tokens, inputs.layout
        binding = cache.bind(layout.width)
        no_latents = np.full_like(tokens.token_ids, NO_LATENT)
        offered = {
            "token_ids": tokens.token_ids,
            "type_ids": tokens.type_ids,
            "pos_ids": tokens.pos_ids,
            "role_ids": np.full_like(tokens.token_ids, -1) if tokens.role_ids is None else tokens.role_ids,
            "latent_ids": inputs.latent_ids,
            "token_latent_ids": no_latents if tokens.latent_ids is None else tokens.latent_ids,
            "sequence_lengths": sequence_lengths,
            "lines": layout.slots,
            "columns": layout.cache_positions,
            "visible": layout.dense_mask(cache.bound_length),
            "wanted": inputs.wanted,
        }
        # The binding does not keep an array alive, so this dictionary has to.
        arrays = {name: np.ascontiguousarray(array) for name, array in offered.items() if name in self._input_names}
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        logits = np.empty((len(inputs.wanted), self._num_outputs), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        return logits


class _Cache:
    """A store is [positions, slots, kv_heads, size], so the positions in use are one block of memory."""

    def __init__(
        self, session: Any, config: ModelConfig, num_slots: int, capacity: int, is_scratch: bool = False
    ) -> None:
        """A scratch cache serves one pass, so all the layers can use the same memory."""
        self.num_slots, self.capacity = num_slots, capacity
        self.bound_length = 0
        self._binding = session.io_binding()
        self._stores: dict[str, Floats] = {}
        copies = 1 if is_scratch else config.num_hidden_layers
        for kind, size in (("keys", config.key_size), ("values", config.value_size)):
            memory = _cache_memory(copies, capacity, num_slots, config.num_key_value_heads, size)
            for depth in range(config.num_hidden_layers):
                self._stores[f"{kind}.{depth}"] = memory[depth % copies]

    def bind(self, length: int) -> Any:
        """Bind at least the first `length` positions, as the graph's inputs and as its outputs."""
        length = min(math.ceil(length / _BINDING_STEP) * _BINDING_STEP, self.capacity)
        if length != self.bound_length:
            self.bound_length = length
            for name, store in self._stores.items():
                value = onnxruntime.OrtValue.ortvalue_from_numpy(store[:length])
                self._binding.bind_ortvalue_input(name, value)
                self._binding.bind_ortvalue_output(f"new_{name}", value)
        return self._binding

    def copy(self, index: CacheIndex, source: Cache, source_index: CacheIndex) -> None:
        assert isinstance(source, _Cache)
        for name, store in self._stores.items():
            store[index.positions, index.slots] = source._stores[name][source_index.positions, source_index.slots]


def _cache_memory(*shape: int) -> Floats:
    """A float32 array of zeros, for a key-value cache.

    NumPy asks the system for huge pages, which are faster to fill, but the first write to one clears megabytes.
    In a large cache that would stall the server's other requests, so a large cache gets ordinary pages.
    """
    size = 4 * math.prod(shape)
    if size <= _MOST_BYTES_IN_HUGE_PAGES:
        return np.zeros(shape, np.float32)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.float32).reshape(shape)
