"""Trading time for memory: keep only each segment's input, and run it again in the backward pass."""

from functools import partial

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from knover.models.transformer import LayerCalls, Transformer, run_in_order


def enable_recompute(transformer: Transformer, layers_per_segment: int) -> None:
    def run_in_segments(layers: LayerCalls, hidden: Tensor) -> Tensor:
        if not paddle.is_grad_enabled():
            return run_in_order(layers, hidden)
        if hidden.stop_gradient:  # as under LoRA; Paddle would warn at every step
            hidden = hidden.detach()
            hidden.stop_gradient = False
        for start in range(0, len(layers), layers_per_segment):
            segment = partial(run_in_order, layers[start : start + layers_per_segment])
            hidden = recompute(segment, hidden, use_reentrant=False)
        return hidden

    transformer.run_layers = run_in_segments
