"""The model itself as a back end, on any device."""

import dataclasses

import numpy as np
import paddle
from paddle import Tensor

from knover.backends.base import Cache, Cells, Pass
from knover.config.model_config import ModelConfig
from knover.models.attention import MaskedAttention
from knover.models.base import DialogueModel
from knover.models.layout import Layout
from knover.runtime.precision import Precision
from knover.runtime.tensors import Floats, tensor, to_floats

# Attention reads the whole cache, since a product would copy a slice of it. So spare columns cost time.
_SPARE_STEPS = 8


class PaddleBackend:
    def __init__(self, model: DialogueModel, precision: Precision) -> None:
        self.rows_at_once = 1024 if paddle.get_device() == "cpu" else 8192
        self._model = model
        self._precision = precision

    def cache(self, num_lines: int, columns: int, growth: int) -> Cache:
        capacity = columns + (max(_SPARE_STEPS * growth, columns // 4) if growth else 0)
        return _Cache(self._model.transformer.own_config, num_lines, capacity, self._precision.dtype)

    def logits(self, work: Pass, cache: Cache | None = None) -> Floats:
        model = self._model
        with paddle.no_grad(), self._precision.autocast():
            attention = (
                _CachedAttention(work.layout, model.transformer.own_config, cache)
                if isinstance(cache, _Cache)
                else MaskedAttention(work.layout, model.transformer.own_config)
            )
            embedded = model.embed(work.tokens, work.latent_ids)
            return to_floats(model.logits(model.transformer(embedded, work.tokens.pos_ids, attention, work.wanted)))


class _Cache:
    def __init__(self, config: ModelConfig, num_lines: int, capacity: int, dtype: str) -> None:
        self.num_lines, self.capacity = num_lines, capacity
        self._groups = config.num_key_value_heads
        self.stores = [
            paddle.zeros([num_lines * self._groups * capacity, size], dtype)  # type: ignore[arg-type]
            for _ in range(config.num_hidden_layers)
            for size in (config.key_size, config.value_size)
        ]

    def index(self, cells: Cells) -> Tensor:
        """The rows of a store that hold these cells, group by group."""
        heads = cells.lines[:, None] * self._groups + np.arange(self._groups)
        return tensor((heads * self.capacity + cells.columns[:, None]).ravel())

    def copy(self, cells: Cells, source: Cache, source_cells: Cells) -> None:
        assert isinstance(source, _Cache)
        index, source_index = self.index(cells), source.index(source_cells)
        for store, source_store in zip(self.stores, source.stores, strict=True):
            paddle.scatter_(store, index, paddle.gather(source_store, source_index))


class _CachedAttention(MaskedAttention):
    def __init__(self, layout: Layout, config: ModelConfig, cache: _Cache) -> None:
        self._cache = cache
        visible = np.pad(layout.visible, ((0, 0), (0, cache.capacity - layout.width)))
        super().__init__(dataclasses.replace(layout, visible=visible), config)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attend(query, self._stored(2 * layer, key), self._stored(2 * layer + 1, value))

    def _place_keys(self) -> None:
        self._index = self._cache.index(Cells(self._layout.lines, self._layout.columns))

    def _stored(self, number: int, rows: Tensor) -> Tensor:
        store = self._cache.stores[number]
        paddle.scatter_(store, self._index, rows.reshape([-1, store.shape[1]]).astype(store.dtype))
        return store.reshape([self._cache.num_lines, self._groups, self._cache.capacity, -1])
