"""Paddle's `PipelineStage` and its schedules, for micro-batches that differ in their numbers of tokens.

Two tensors pass from a stage to the next. One is the hidden states, [tokens, hidden_size]. The other has two numbers:
the loss so far, to which a mixture's layers add on every stage, and how many dropout masks have been drawn.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor, nn
from paddle.distributed.auto_parallel.pipelining.schedules import Schedule1F1B, ScheduleFThenB
from paddle.distributed.auto_parallel.pipelining.stage import PipelineStage
from paddle.distributed.auto_parallel.pipelining.utils import TensorMeta

from knover.common.errors import UserError
from knover.runtime import device
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import requiring_grad


class Handover(NamedTuple):
    hidden: Tensor
    masks_drawn: int
    """On a CPU. The next stage skips as many, and so draws the masks that one process would."""


Work = Callable[[int, Handover | None], tuple[Handover | None, Tensor]]
"""From a micro-batch's index and what was received, to what is to be sent and this stage's own loss.

The first stage receives None, and the last sends None.
"""


def sends_block() -> bool:
    """gloo's send returns only when the other rank receives. In 1F1B, two neighbours would both wait to send."""
    return bool(dist.get_backend().lower() == "gloo")


class Neighbours:
    """This rank's links to the stages before and after it. Every rank must make one at the same point."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.group = ranks.group("pp")
        # gloo matches a send with a receive by counting a group's operations on each rank. A middle stage has
        # twice as many as the first, so each pair of neighbours needs a group of its own.
        stages, own = ranks.along("pp"), ranks.pp_index
        peers = [stages[index] for index in (own - 1, own + 1) if 0 <= index < len(stages)]
        pairs = [(min(peer, ranks.index), max(peer, ranks.index)) for peer in peers]
        self._pair_groups = dict(zip(peers, ranks.make_groups(pairs), strict=True))

    def route(self, operations: list[Any]) -> list[Any]:
        """The same sends or receives, all with one neighbour, in the group of that pair."""
        if operations and sends_block():
            self.ranks.meet(operations[0].peer)  # gloo gives up after 30 s, and a stage may well work for longer
        return [dist.P2POp(each.op, each.tensor, each.peer, self._pair_groups[each.peer]) for each in operations]


def run_schedule(neighbours: Neighbours, work: Work, shapes: Sequence[list[int]], backward: bool) -> None:
    """Run the micro-batches through all the stages. `shapes` has the shape of each one's hidden states."""
    count = len(shapes)
    stage = _Stage(neighbours, work, shapes)
    kind = Schedule1F1B if backward and not sends_block() else ScheduleFThenB
    schedule = kind(stage, count, loss_fn=(lambda loss, _target: loss) if backward else None)
    # The schedule's own preparation fails on a last stage that was told its shapes, and did not infer them.
    stage._prepare_forward_infra(count, ())
    if backward:
        stage._prepare_backward_infra(count)
    schedule._stage_initialized = True
    # Paddle looks up the stage in the global mesh, though only distributed tensors would need it.
    dist.set_mesh(dist.ProcessMesh([[rank] for rank in neighbours.ranks.along("pp")], dim_names=["pp", "rank"]))
    try:
        schedule.step(target=paddle.zeros([count]))
    except RuntimeError as error:  # Paddle wraps whatever the forward pass raises
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise


class _Forward(nn.Layer):
    """Both schedules take the micro-batches forward in their order."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work
        self._next_index = 0

    def forward(self, hidden: Tensor | None = None, numbers: Tensor | None = None) -> Any:
        received, loss = None, paddle.zeros([1])
        if hidden is not None and numbers is not None:
            masks_drawn = 0 if device.is_gpu() else int(numbers[1])  # reading it would wait for the GPU
            received, loss = Handover(hidden, masks_drawn), numbers[:1]
        to_send, own_loss = self._work(self._next_index, received)
        self._next_index += 1
        loss = loss + own_loss.astype("float32").reshape([1])
        if to_send is None:
            return loss
        numbers = paddle.concat([loss, paddle.full([1], to_send.masks_drawn, "float32")])
        # Paddle returns a gradient for each tensor that was sent.
        return requiring_grad(to_send.hidden.astype("float32")), requiring_grad(numbers)


class _Stage(PipelineStage):
    """Paddle's stage holds buffers of one shape for all the micro-batches throughout a step.

    This one makes each buffer when it is needed, in its own shape, and frees it after the backward pass.
    """

    def __init__(self, neighbours: Neighbours, work: Work, shapes: Sequence[list[int]]) -> None:
        index, count = neighbours.ranks.pp_index, neighbours.ranks.degrees.pp
        # The hidden states' real shape comes later.
        hidden, numbers, loss = (TensorMeta(requiring_grad(paddle.zeros([size]))) for size in (1, 2, 1))
        inputs = () if index == 0 else (hidden, numbers)
        outputs = (loss,) if index == count - 1 else (hidden, numbers)
        super().__init__(_Forward(work), index, count, inputs, outputs, neighbours.group)
        self.grads_meta = outputs
        self._neighbours = neighbours
        self._shapes = shapes

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[Any]:
        if not self.is_first:
            self._input(fwd_chunk_id).buffer = requiring_grad(paddle.empty(self._shapes[fwd_chunk_id], "float32"))
        return self._neighbours.route(super().get_fwd_recv_ops(fwd_chunk_id))

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[Any]:
        return self._neighbours.route(super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[Any]:
        if not self.is_last:
            self.grad_recv_info[bwd_chunk_id][0].buffer = paddle.empty(self._shapes[bwd_chunk_id], "float32")
        return self._neighbours.route(super().get_bwd_recv_ops(bwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[Any]:
        operations = super().get_bwd_send_ops(bwd_chunk_id)
        self.output_chunks[bwd_chunk_id] = None
        del self.grad_recv_info[bwd_chunk_id]
        if not self.is_first:
            self._input(bwd_chunk_id).buffer = None
        return self._neighbours.route(operations)

    def clear_runtime_states(self) -> None:
        """A stage serves one step, so there is nothing to clear. Paddle's own method fails on unused buffers."""

    def _input(self, index: int) -> Any:
        """Paddle's record of the hidden states that a micro-batch receives."""
        return self.args_recv_info[index][0]

    def _validate_fwd_outputs(self, outputs: tuple[Tensor, ...]) -> None:
        """A message of another size than the receiver expects would hang NCCL."""
        expected = self._shapes[len(self.output_chunks) - 1]
        assert self.is_last or outputs[0].shape == expected, f"{outputs[0].shape} is sent, and {expected} awaited"
