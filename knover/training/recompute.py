"""Trading time for memory: keep only the input of a part, and run it again in the backward pass."""

import ctypes
import math
import platform
from functools import partial

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from knover.config.training_options import StepOptions
from knover.models.attention import Attention
from knover.models.transformer import LayerCalls, Transformer, run_in_order

_LARGE_ACTIVATION = 2**17
_LAYERS_BETWEEN_TRIMS = 4
"""Trimming at every layer makes a step about a tenth slower, in page faults."""
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def enable_recompute(transformer: Transformer, options: StepOptions) -> None:
    def run_in_segments(layers: LayerCalls, hidden: Tensor) -> Tensor:
        if not paddle.is_grad_enabled():
            return run_in_order(layers, hidden)
        if hidden.stop_gradient:  # as under LoRA; Paddle would warn at every step
            hidden = hidden.detach()
            hidden.stop_gradient = False
        whole = layers[: options.recompute_layers or None] if options.use_recompute else []
        for start in range(0, len(whole), options.checkpointing_every_n_layers):
            segment = partial(_run_segment, whole[start : start + options.checkpointing_every_n_layers])
            hidden = recompute(segment, hidden, use_reentrant=False)
        rest = layers[len(whole) :]
        if options.recompute_attention:
            rest = [partial(call, attention=partial(_attend_again, call.keywords["attention"])) for call in rest]
        return run_in_order(rest, hidden)

    transformer.run_layers = run_in_segments


def _run_segment(layers: LayerCalls, hidden: Tensor) -> Tensor:
    # Small objects of the autograd graph settle between freed activations, whose space glibc then cannot reuse.
    # With long rows that costs much of the memory that recomputing saves, so free pages go back to the system.
    is_due = any(layer.keywords["depth"] % _LAYERS_BETWEEN_TRIMS == 0 for layer in layers)
    if is_due and _IS_GLIBC and hidden.place.is_cpu_place() and math.prod(hidden.shape) >= _LARGE_ACTIVATION:
        ctypes.CDLL(None).malloc_trim(0)
    return run_in_order(layers, hidden)


def _attend_again(attention: Attention, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    attended: Tensor = recompute(partial(attention, layer), query, key, value, use_reentrant=False)
    return attended
