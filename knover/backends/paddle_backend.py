"""The model itself as a back end, on any device."""

import paddle
from paddle import Tensor

from knover.backends.base import Cache, CacheIndex, Logits, Pass, cache_values_per_token
from knover.config.model_config import ModelConfig
from knover.models.attention import KeyValues
from knover.models.base import DialogueModel
from knover.models.layout import Layout
from knover.runtime import kernels
from knover.runtime.precision import Precision
from knover.runtime.tensors import Floats, tensor, to_floats

_SPARE_STEPS = 16


class PaddleBackend:
    is_paddle = True

    def __init__(self, model: DialogueModel, precision: Precision) -> None:
        self.is_on_gpu = not kernels.uses_cpu_kernels()
        self.tokens_per_pass = 8192 if self.is_on_gpu else 1024
        bytes_per_value = 4 if precision.dtype == "float32" else 2
        self.cache_bytes_per_token = bytes_per_value * cache_values_per_token(model.transformer.own_config)
        self._model = model
        self._precision = precision

    def cache(self, num_slots: int, length: int, growth: int) -> Cache:
        spare = max(_SPARE_STEPS * growth, length // 4) if growth else 0
        return _Cache(self._model.transformer.own_config, num_slots, length + spare, self._precision.dtype)

    def logits(self, inputs: Pass, cache: Cache | None = None) -> Floats:
        return to_floats(self._forward(inputs, cache))

    def next_token_logits(self, inputs: Pass, cache: Cache) -> Logits:
        logits = self._forward(inputs, cache)
        return logits.astype("float32") if self.is_on_gpu else to_floats(logits)

    def _forward(self, inputs: Pass, cache: Cache | None) -> Tensor:
        model, layout = self._model, inputs.layout
        kv_cache = cache.for_pass(layout) if isinstance(cache, _Cache) else None
        with paddle.no_grad(), self._precision.autocast():
            embedded = model.embed(inputs.tokens, inputs.latent_ids)
            hidden = model.transformer(embedded, inputs.tokens.pos_ids, layout, inputs.wanted, kv_cache)
            return model.logits(hidden)


class _Cache:
    def __init__(self, config: ModelConfig, num_slots: int, capacity: int, dtype: str) -> None:
        self.num_slots, self.capacity = num_slots, capacity

        def stores(heads: int, size: int) -> list[Tensor]:
            shape = [num_slots * capacity, heads, size]
            return [paddle.zeros(shape, dtype) for _ in range(config.num_hidden_layers)]  # type: ignore[arg-type]

        if config.multi_latent_attention:  # one entry is both key and value
            self._keys, self._values = stores(1, config.cached_values), []
        else:
            self._keys = stores(config.num_key_value_heads, config.key_size)
            self._values = stores(config.num_key_value_heads, config.value_size)

    def for_pass(self, layout: Layout) -> KeyValues:
        index = self._flat_index(CacheIndex(layout.slots, layout.cache_positions))

        def updated(store: Tensor, states: Tensor) -> Tensor:
            paddle.scatter_(store, index, states.astype(store.dtype))
            return store.reshape([self.num_slots, self.capacity, *store.shape[1:]])

        def key_values(depth: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys = updated(self._keys[depth], key)
            return keys, updated(self._values[depth], value) if self._values else keys

        return key_values

    def copy(self, index: CacheIndex, source: Cache, source_index: CacheIndex) -> None:
        assert isinstance(source, _Cache)
        to_index, from_index = self._flat_index(index), source._flat_index(source_index)
        for store, source_store in zip(self._keys + self._values, source._keys + source._values, strict=True):
            paddle.scatter_(store, to_index, paddle.gather(source_store, from_index))

    def _flat_index(self, index: CacheIndex) -> Tensor:
        return tensor(index.slots * self.capacity + index.positions)
