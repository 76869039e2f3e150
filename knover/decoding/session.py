"""The two steps of decoding: encode the prompts once, then advance by one token at a time."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.config.architecture import Architecture
from knover.data.batch import Ints, Sequences
from knover.models.attention import PADDING, HeadGrid, Layout, MaskedAttention
from knover.models.unified_transformer import UnifiedTransformer
from knover.runtime.tensors import Floats, take, tensor, to_floats

KeysAndValues = list[tuple[Tensor, Tensor]]


class Session:
    """Starts with one row for each prompt. `logits` always has the next token's logits for each row."""

    def __init__(self, model: UnifiedTransformer, prompts: Sequences, latent_ids: Ints) -> None:
        self._model = model
        self._prompts = prompts
        self._prompt_of_row = np.arange(len(prompts))
        self._steps = 0
        embedded, layout = model.prompt(prompts, latent_ids)
        recorder = _RecordingAttention(layout, model.shape)
        hidden = model.transformer(embedded, prompts.pos_ids, recorder)
        self._cache = _Cache(recorder.recorded, layout, model.shape)
        self.logits: Floats = to_floats(model.logits(take(hidden, prompts.ends - 1)))

    def advance(self, parents: Ints, token_ids: Ints) -> None:
        """Row i becomes the former row parents[i] and one more token. Rows without a child are dropped."""
        self._prompt_of_row = self._prompt_of_row[parents]
        self._cache.rearrange(parents, self._prompt_of_row)
        self._steps += 1
        prompts = self._prompts
        last = (prompts.ends - 1)[self._prompt_of_row]
        step = Sequences(
            token_ids,
            prompts.type_ids[last],
            prompts.pos_ids[last] + self._steps,
            None if prompts.role_ids is None else prompts.role_ids[last],
            lengths=np.ones_like(last),
            context_lengths=np.zeros_like(last),
        )
        hidden = self._model.transformer(self._model.transformer.embeddings(step), step.pos_ids, self._cache)
        self.logits = to_floats(self._model.logits(hidden))


class _RecordingAttention(MaskedAttention):
    def __init__(self, layout: Layout, shape: Architecture) -> None:
        super().__init__(layout, shape)
        self.recorded: KeysAndValues = []

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self.recorded.append((keys, values))
        return super().attend(query, keys, values)


class _Cache:
    """Attention of one new token in each row, over its prompt and its own earlier tokens.

    A prompt's keys and values exist once, however many samples or beams continue it:
    the queries of those rows are grouped to meet them.
    """

    def __init__(self, shared: KeysAndValues, layout: Layout, shape: Architecture) -> None:
        self._shared = shared
        self._own: dict[int, tuple[Tensor, Tensor]] = {}
        self._heads, self._groups = shape.num_attention_heads, shape.num_key_value_heads
        self._is_token = layout.grid != PADDING
        self._prompts = np.arange(len(layout.grid))
        self._prompt_of_row: Ints = np.empty(0, np.int64)

    def rearrange(self, parents: Ints, prompt_of_row: Ints) -> None:
        if not np.array_equal(parents, np.arange(len(self._prompt_of_row))):
            index = tensor(parents)
            for layer, (keys, values) in self._own.items():
                self._own[layer] = paddle.gather(keys, index), paddle.gather(values, index)
        if not np.array_equal(prompt_of_row, self._prompt_of_row):
            self._regroup(prompt_of_row)

    def _regroup(self, prompt_of_row: Ints) -> None:
        self._prompt_of_row = prompt_of_row
        prompts, sizes = np.unique(prompt_of_row, return_counts=True)
        if len(prompts) < len(self._prompts):
            kept = np.searchsorted(self._prompts, prompts)
            for layer, (keys, values) in enumerate(self._shared):
                self._shared[layer] = take(keys, kept), take(values, kept)
            self._prompts = prompts
        grid = np.full((len(prompts), sizes.max()), PADDING)
        grid[np.arange(sizes.max()) < sizes[:, None]] = np.argsort(prompt_of_row, kind="stable")
        self._grid = HeadGrid(grid, self._heads, self._groups)
        self._mask = self._grid.mask(self._is_token[prompts, None, :])

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        by_head = [len(query), self._groups, self._heads // self._groups, -1]
        own_keys, own_values = (new.reshape([len(query), self._groups, 1, -1]) for new in (key, value))
        if layer in self._own:
            own_keys = paddle.concat([self._own[layer][0], own_keys], axis=2)
            own_values = paddle.concat([self._own[layer][1], own_values], axis=2)
        self._own[layer] = own_keys, own_values
        shared_keys, shared_values = self._shared[layer]

        on_prompt = self._grid.collect(
            paddle.matmul(self._grid.spread(query), shared_keys, transpose_y=True) + self._mask
        )
        on_own = paddle.matmul(query.reshape(by_head), own_keys, transpose_y=True)
        weights = F.softmax(paddle.concat([on_prompt.reshape(by_head), on_own.astype(on_prompt.dtype)], axis=3))
        on_prompt, on_own = paddle.split(weights, [shared_keys.shape[2], own_keys.shape[2]], axis=3)
        from_prompt = self._grid.collect(self._grid.spread(on_prompt) @ shared_values)
        return from_prompt + (on_own @ own_values).reshape([len(query), -1])
