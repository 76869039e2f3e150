"""Trading time for memory: keep only the input of a part, and run it again in the backward pass.

This also decides what is offloaded. A part that is both recomputed and offloaded keeps its input on the host.
"""

import ctypes
import logging
import math
import platform
from collections.abc import Callable
from functools import partial

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from knover.config.training_options import StepOptions
from knover.models.attention import Attention
from knover.models.transformer import LayerCalls, Transformer, run_in_order
from knover.runtime.device import is_gpu
from knover.training.offloading import Offloader, recompute_from_host

logger = logging.getLogger(__name__)

_LARGE_ACTIVATION = 2**17
_LAYERS_BETWEEN_TRIMS = 4
"""Trimming at every layer makes a step about a tenth slower, in page faults."""
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def enable_recompute(transformer: Transformer, options: StepOptions) -> None:
    """Recompute and offload the activations of the layers that the options choose."""

    def run_in_segments(layers: LayerCalls, hidden: Tensor) -> Tensor:
        if not paddle.is_grad_enabled():
            return run_in_order(layers, hidden)
        if hidden.stop_gradient:  # as under LoRA; Paddle would warn at every step
            hidden = hidden.detach()
            hidden.stop_gradient = False
        whole = layers[: options.recompute_layers or None] if options.use_recompute else []
        for start in range(0, len(whole), options.checkpointing_every_n_layers):
            segment = whole[start : start + options.checkpointing_every_n_layers]
            is_offloaded = any(options.offloads(layer.keywords["depth"]) for layer in segment)
            recomputed = recompute_from_host if is_offloaded else _recompute_on_device
            hidden = recomputed(partial(_run_segment, segment), hidden)
        for layer in layers[len(whole) :]:
            if options.offloads(layer.keywords["depth"]):
                hidden = _run_offloaded(layer, hidden, options.recompute_attention)
            elif options.recompute_attention:
                hidden = layer(hidden, attention=partial(_attend_again, layer.keywords["attention"]))
            else:
                hidden = layer(hidden)
        return hidden

    transformer.run_layers = run_in_segments


def report_offloading(options: StepOptions) -> None:
    layers = f"layers {options.offload_layers}" if options.offload_layers else "all layers"
    if is_gpu():
        logger.info(f"The activations of {layers} wait in host memory for the backward pass.")
    else:
        logger.info(f"activation_offloading ({layers}) saves nothing on a CPU, whose memory is the host's.")


def _recompute_on_device(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    output: Tensor = recompute(function, *inputs, use_reentrant=False)
    return output


def _run_offloaded(layer: partial[Tensor], hidden: Tensor, recomputes_attention: bool) -> Tensor:
    offloader = Offloader()

    def attend_again(depth: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with offloader.paused():
            return recompute_from_host(partial(layer.keywords["attention"], depth), query, key, value)

    with offloader:
        return layer(hidden, attention=attend_again) if recomputes_attention else layer(hidden)


def _run_segment(layers: LayerCalls, hidden: Tensor) -> Tensor:
    # Small objects of the autograd graph settle between freed activations, whose space glibc then cannot reuse.
    # With long rows that costs much of the memory that recomputing saves, so free pages go back to the system.
    is_due = any(layer.keywords["depth"] % _LAYERS_BETWEEN_TRIMS == 0 for layer in layers)
    if is_due and _IS_GLIBC and hidden.place.is_cpu_place() and math.prod(hidden.shape) >= _LARGE_ACTIVATION:
        ctypes.CDLL(None).malloc_trim(0)
    return run_in_order(layers, hidden)


def _attend_again(attention: Attention, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _recompute_on_device(partial(attention, layer), query, key, value)
