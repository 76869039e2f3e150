"""Paddle's fused attention for GPUs, FlashMask, and the check that a job runs before it relies on it."""

import logging
from functools import cache

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor

from knover.runtime.attention import Kernel, Mask, PlainKernel, Settings
from knover.runtime.tensors import tensor, to_floats

logger = logging.getLogger(__name__)

TOLERANCE = {"float16": 0.01, "bfloat16": 0.05}
"""For compare_with_plain: about a dozen roundings in each type. A wrong mask gives errors near 1."""

_CHECKED_LENGTH = 300
"""More than two of the kernel's blocks of 128, and no multiple of that."""

_LARGEST_HEAD = 256


def can_fuse(mask: Mask, settings: Settings) -> bool:
    """FlashMask has no soft cap and no arbitrary mask, and its dropout cannot be checked against the plain kernel."""
    is_plain_softmax = not settings.softcap and not settings.dropout
    return mask.visible is None and is_plain_softmax and settings.value_size <= settings.key_size <= _LARGEST_HEAD


class FusedKernel:
    """FlashMask wants query i to come from the token of key i, so the queries are moved there and back."""

    def __init__(self, mask: Mask, settings: Settings, dtype: str) -> None:
        self._scale = settings.scale
        self._dtype = dtype
        batch, num_queries = mask.starts.shape
        self._num_keys = int(mask.ends.max())

        is_real = (mask.ends > 0).ravel()
        aligned = (np.arange(batch)[:, None] * self._num_keys + mask.own_keys).ravel()
        query_at = np.zeros(batch * self._num_keys, np.int64)  # where there is none, any query will do
        query_at[aligned[is_real]] = np.flatnonzero(is_real)
        self._to_aligned, self._from_aligned = tensor(query_at), tensor(aligned)
        self._output_shape = [batch, num_queries, settings.heads, -1]

        first_query, end_query = _queries_of_each_key(mask, self._num_keys)
        self._is_causal = bool((first_query == np.arange(self._num_keys)).all())
        # [batch, 1, keys, 1 or 2]: for each key, the first masked query below the diagonal, and the end of those above.
        bounds = [end_query] if self._is_causal else [end_query, first_query]
        self._startend_row_indices = tensor(np.stack(bounds, axis=-1)[:, None].astype(np.int32))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, _, heads, size = query.shape
        # The kernel always divides the scores by the square root of the head size.
        extra_scale = self._scale * size**0.5
        if not np.isclose(extra_scale, 1):
            query = query * extra_scale
        query = paddle.gather(query.flatten(0, 1), self._to_aligned).reshape([batch, self._num_keys, heads, size])
        value_size = value.shape[3]
        if value_size < size:  # the kernel has one head size
            value = paddle.concat([value, paddle.zeros([*value.shape[:3], size - value_size], value.dtype)], axis=3)
        output = F.flashmask_attention(
            query.astype(self._dtype),  # type: ignore[arg-type]
            key[:, : self._num_keys].astype(self._dtype),  # type: ignore[arg-type]
            value[:, : self._num_keys].astype(self._dtype),  # type: ignore[arg-type]
            self._startend_row_indices,
            causal=self._is_causal,
        )
        if value_size < size:
            output = output[:, :, :, :value_size]
        return paddle.gather(output.astype(value.dtype).flatten(0, 1), self._from_aligned).reshape(self._output_shape)


def _queries_of_each_key(mask: Mask, num_keys: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The mask by keys: [batch, keys] arrays of the first query that sees each key, and of the end of those that do.

    Those queries are consecutive, because a later token's range of keys never starts or ends earlier. Every key is
    seen from its own place, so that no row of the softmax is empty.
    """
    keys = np.arange(num_keys)
    first_query = np.tile(keys, (len(mask.starts), 1))
    end_query = first_query + 1
    for entry in range(len(mask.starts)):
        real = np.flatnonzero(mask.ends[entry])
        in_order = real[np.argsort(mask.own_keys[entry, real])]
        places = mask.own_keys[entry, in_order]
        first = np.searchsorted(mask.ends[entry, in_order], keys, side="right")
        end = np.searchsorted(mask.starts[entry, in_order], keys, side="right")
        seen = first < end
        first_query[entry, seen] = np.minimum(places[first[seen]], keys[seen])
        end_query[entry, seen] = np.maximum(places[end[seen] - 1], keys[seen]) + 1
    return first_query, end_query


@cache
def passes_check(dtype: str, heads: int, kv_heads: int, head_size: int) -> bool:
    """Whether the fused kernel runs on this device, and agrees with the plain one. If not, warn."""
    try:
        error = compare_with_plain(dtype, heads, kv_heads, head_size)
    except Exception as failure:  # Paddle has no one type for a kernel that its build or the GPU lacks
        reason = str(failure).strip().partition("\n")[0]
        logger.warning(f"Fused attention cannot run here ({reason}). The plain kernel is used, which is slower.")
        return False
    if not error <= TOLERANCE[dtype]:
        logger.warning(f"Fused attention is off by {error:.1%} here. The plain kernel is used, which is slower.")
        return False
    return True


def compare_with_plain(dtype: str, heads: int = 4, kv_heads: int = 2, head_size: int = 64) -> float:
    """The largest relative error of the fused kernel's output and gradients, over every kind of mask."""
    rng = np.random.default_rng(0)  # not Paddle's generator, whose state decides a run's dropout
    settings = Settings(heads, kv_heads, head_size, head_size, scale=head_size**-0.5)
    errors = []
    for mask in _masks_to_check():
        batch, length = mask.starts.shape
        query, key, value, output_grad = (
            rng.standard_normal((batch, length, count, head_size), np.float32)
            for count in (heads, kv_heads, kv_heads, heads)
        )
        is_real = (mask.ends > 0)[:, :, None, None].astype(np.float32)
        fused = _output_and_grads(FusedKernel(mask, settings, dtype), [query, key, value], output_grad, is_real)
        plain = _output_and_grads(PlainKernel(mask, settings), [query, key, value], output_grad, is_real)
        for found, expected in zip(fused, plain, strict=True):
            errors.append(np.abs(found - expected).max() / np.abs(expected).max())
    return float(np.max(errors))


def _masks_to_check() -> list[Mask]:
    """A whole sequence beside two packed ones and padding: causal, with a window, and with a bidirectional start."""
    own_keys = np.tile(np.arange(_CHECKED_LENGTH), (2, 1))
    starts = np.zeros_like(own_keys)
    starts[1, 100:250] = 100
    is_real = np.ones_like(own_keys)
    is_real[1, 250:] = 0
    causal = Mask(starts, (own_keys + 1) * is_real, own_keys * is_real)
    prefix = Mask(starts, np.maximum(own_keys + 1, starts + 70) * is_real, own_keys * is_real)
    return [causal, causal.with_window(40), prefix]


def _output_and_grads(
    kernel: Kernel, arrays: list[NDArray[np.float32]], output_grad: NDArray[np.float32], is_real: NDArray[np.float32]
) -> list[NDArray[np.float32]]:
    inputs = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
    with paddle.enable_grad(), paddle.amp.auto_cast(enable=False):
        output = kernel(*inputs) * tensor(is_real)
        grads = paddle.grad([output], inputs, [tensor(output_grad)])
    return [to_floats(item) for item in (output, *grads)]
