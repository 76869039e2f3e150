"""Pipeline parallelism: each rank runs some of the layers, and hands the hidden states to the next.

Every stage runs the task's own code on the same batch, so each makes its own masks and positions. A later stage takes
the received hidden states in place of the embeddings, and an earlier one is interrupted after its layers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.utils import map_structure

from knover.common.errors import UserError
from knover.config.stages import TOKEN_TABLE, Stage
from knover.models.base import DialogueModel, Term
from knover.models.transformer import LayerCalls
from knover.parallel.pipeline_schedule import Handover, Neighbours, run_schedule
from knover.parallel.pipeline_weights import is_tied
from knover.runtime.cpu_dropout import DropoutMask, skip_masks
from knover.runtime.dist_tensors import all_reduce_sum
from knover.runtime.ranks import Ranks

_ONE_PASS_ONLY = (
    "With pp_degree, a task's loss may call the model once with gradients, after any calls without them, and may use "
    "the transformer in no other way. This task does otherwise. Unset pp_degree, and use shard_weights or mp_degree."
)


class _Interruption(Exception):
    """Leaves the task's code where the rest of it is another stage's work."""


@dataclass
class _Pass:
    """One micro-batch on its way through this stage."""

    shape: list[int] = field(default_factory=list)
    """Of the hidden states between two stages. It is empty until a rehearsal has found it."""
    earlier_results: list[Any] = field(default_factory=list)
    """Of the calls without gradients that come first, such as that of DPO's reference model."""
    received: Handover | None = None
    to_send: Handover | None = None
    has_run: bool = False
    masks_at_start: int = field(default_factory=lambda: DropoutMask.num_drawn)


class Pipeline:
    """Once this is made, calling a model under `no_grad` runs all the stages, and gives each of them the result.

    So validation needs to know nothing of stages. Training goes through `train`.
    """

    def __init__(self, models: Sequence[DialogueModel], stage: Stage, ranks: Ranks) -> None:
        """`models` are the trained one and any reference, which `keep_own_stage` has cut."""
        self.stage = stage
        self._ranks = ranks
        self._neighbours = Neighbours(ranks)
        self._pass: _Pass | None = None
        holds_a_copy = is_tied(models[0]) and (stage.is_first or stage.is_last)
        trained = models[0].trainable()
        self._tied = {name: trained[name] for name in sorted(trained) if holds_a_copy and name.startswith(TOKEN_TABLE)}
        for model in models:
            model.forward = partial(self._call_model, model.forward)  # type: ignore[method-assign]
            transformer: Any = model.transformer
            transformer.register_forward_pre_hook(partial(self._enter_transformer, model.config.hidden_size))
            transformer.run_layers = partial(self._run_own_layers, transformer.run_layers)

    def train(self, rehearsals: Sequence[Callable[[], object]], weighted_loss: Callable[[int], Tensor]) -> None:
        """The forward and backward passes of a step's micro-batches.

        Each rehearsal computes one's loss, and is interrupted at the first layer. `weighted_loss` takes one's index,
        calls the task through `own_terms`, and returns what to differentiate.
        """
        passes = [self._rehearse(rehearsal) for rehearsal in rehearsals]
        self._run(passes, weighted_loss, backward=True)

    def own_terms(self, loss: Callable[[Any], dict[str, Term]], batch: Any) -> dict[str, Term]:
        """The task's terms on the last stage, and none on the others."""
        with suppress(_Interruption):
            return loss(batch)
        return {}

    def sum_tied_grads(self, grads: dict[str, Tensor]) -> None:
        """Give both copies of the token table the whole gradient, so that they stay equal. Every rank must call it."""
        self._ranks.barrier()
        first, *_, last = self._ranks.along("pp")
        for name, weight in self._tied.items():
            own = grads[name] if name in grads else paddle.zeros_like(weight)  # a batch may have no use for the head
            grads[name] = all_reduce_sum(own, dist.ProcessMesh([first, last], dim_names=["ends"]))

    def _rehearse(self, work: Callable[[], object]) -> _Pass:
        """A stage must know the size of what it will receive, and only the task's code can tell."""
        with self._during(_Pass()) as found, suppress(_Interruption):
            work()
        if not found.shape:
            raise UserError(_ONE_PASS_ONLY)
        return found

    def _run(self, passes: Sequence[_Pass], own_loss: Callable[[int], Tensor], backward: bool) -> None:
        def work(index: int, received: Handover | None) -> tuple[Handover | None, Tensor]:
            rehearsed = passes[index]
            with self._during(_Pass(rehearsed.shape, rehearsed.earlier_results, received)) as current:
                loss = own_loss(index)
            return current.to_send, loss

        run_schedule(self._neighbours, work, [each.shape for each in passes], backward)

    @contextmanager
    def _during(self, current: _Pass) -> Iterator[_Pass]:
        outer, self._pass = self._pass, current
        try:
            yield current
        finally:
            self._pass = outer

    def _call_model(self, forward: Callable[..., Any], *inputs: Any) -> Any:
        current = self._pass
        if paddle.is_grad_enabled():
            return forward(*inputs)
        if current and current.shape:  # within a schedule, the other stages are busy with other micro-batches
            if not current.earlier_results:
                raise UserError(_ONE_PASS_ONLY)
            return current.earlier_results.pop(0)
        result = self._on_all_stages(partial(forward, *inputs))
        if current:
            current.earlier_results.append(result)
        return result

    def _on_all_stages(self, forward: Callable[[], Any]) -> Any:
        results = []

        def work(_index: int) -> Tensor:
            with suppress(_Interruption):
                results.append(map_structure(_to_array, forward()))
            return paddle.zeros([])

        self._run([self._rehearse(forward)], work, backward=False)
        (result,) = self._ranks.gather_along("pp", results)[-1]
        return map_structure(_to_tensor, result)

    def _enter_transformer(self, hidden_size: int, _transformer: object, inputs: tuple[Any, ...]) -> None:
        current = self._pass
        if current is None or current.has_run:
            raise UserError(_ONE_PASS_ONLY)
        if not current.shape:
            current.shape = [len(inputs[0]), hidden_size]
            raise _Interruption
        current.has_run = True

    def _run_own_layers(
        self, run_layers: Callable[[LayerCalls, Tensor], Tensor], layers: LayerCalls, hidden: Tensor
    ) -> Tensor:
        current = self._pass
        assert current
        own = [layer for layer in layers if layer.keywords["depth"] in self.stage.depths]
        hidden, earlier_masks = current.received or (hidden, 0)
        skip_masks(earlier_masks)
        hidden = run_layers(own, hidden)
        if self.stage.is_last:
            return hidden
        current.to_send = Handover(hidden, earlier_masks + DropoutMask.num_drawn - current.masks_at_start)
        raise _Interruption


def _to_array(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value


def _to_tensor(value: Any) -> Any:
    return paddle.to_tensor(value) if isinstance(value, np.ndarray) else value
