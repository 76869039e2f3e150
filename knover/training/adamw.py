"""Paddle's AdamW on plain tensors, with its state whole or sharded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from knover.checkpoint.base import OPTIMIZER_SLOTS
from knover.config.training_options import StepOptions
from knover.runtime.dist_tensors import REPLICATED, from_local, local_value, own_region, to_local
from knover.runtime.tensors import Floats


class Trained(NamedTuple):
    """A weight as an update rule sees it."""

    values: Tensor
    """Updated in place."""
    lr_scale: float
    """Its learning rate over the schedule's."""
    is_decayed: bool


class AdamW:
    """A slot is one part of a weight's optimiser state, such as moment1."""

    SLOTS: tuple[str, ...] = OPTIMIZER_SLOTS

    def __init__(self, tensors: Mapping[str, Trained], options: StepOptions) -> None:
        self._parameters = {name: self._parameter(item.values) for name, item in tensors.items()}
        for name, item in tensors.items():
            self._parameters[name].optimize_attr = {"learning_rate": item.lr_scale}
        decayed = {self._parameters[name].name for name, item in tensors.items() if item.is_decayed}
        parameters = list(self._parameters.values())
        self._adamw: Any = paddle.optimizer.AdamW(
            0.0,
            options.beta1,
            options.beta2,
            options.adam_epsilon,
            parameters=parameters,
            weight_decay=options.weight_decay,
            apply_decay_param_fun=decayed.__contains__,
        )
        self._stepped = self._wrapped(self._adamw)
        # Paddle would make the slots at the first step, too late to restore them, and its
        # public state_dict names them by a counter that differs from process to process.
        self._stepped._create_accumulators(paddle.pir.core.default_main_program().global_block(), parameters)

    def step(self, learning_rate: float, grads: Mapping[str, Tensor]) -> None:
        self._adamw.set_lr(learning_rate)
        # Paddle's own `step` calls this. It reads each parameter's `grad`, and setting those would copy them all.
        pairs = [(parameter, grads[name]) for name, parameter in self._parameters.items() if name in grads]
        self._stepped._apply_optimize(loss=None, startup_program=None, params_grads=pairs)

    def slot(self, kind: str, name: str) -> Tensor:
        return self._stored(kind, name)

    def set_slot(self, kind: str, name: str, values: Floats) -> None:
        """`values` are those that this rank holds."""
        local = local_value(self._stored(kind, name))
        local.set_value(values.reshape(local.shape))

    def state_bytes(self) -> int:
        """On this rank."""
        return sum(
            4 * int(local_value(slot).size) for slots in self._adamw._accumulators.values() for slot in slots.values()
        )

    def _stored(self, kind: str, name: str) -> Tensor:
        stored: Tensor = self._adamw._accumulators[kind][self._parameters[name].name]
        return stored

    def _parameter(self, values: Tensor) -> Any:
        return EagerParamBase.from_tensor(values.detach())

    def _wrapped(self, adamw: Any) -> Any:
        return adamw


class ShardedAdamW(AdamW):
    """Each rank keeps the moments of its shard and updates it; then the ranks exchange their shards.

    There is one of these for each weight, because Paddle's exchange copies all the weights of its optimiser at once.
    The weight is flattened, so that any shape can be sharded.
    """

    def __init__(self, name: str, trained: Trained, options: StepOptions, mesh: Any) -> None:
        self._name, self._values, self._mesh = name, trained.values, mesh
        super().__init__({name: trained}, options)

    def step(self, learning_rate: float, grads: Mapping[str, Tensor]) -> None:
        if self._name not in grads:
            return
        super().step(learning_rate, {self._name: self._flat_on_mesh(grads[self._name])})
        # The exchange gave the parameter new memory. Copy it into the model's weight, and share that memory again.
        parameter = self._parameters[self._name]
        values: Any = self._values.detach()
        values.copy_(local_value(parameter).reshape(values.shape), True)
        alias = self._flat_on_mesh(values)  # it must outlive what get_tensor returns
        parameter.get_tensor()._share_data_with(alias.get_tensor())

    def slot(self, kind: str, name: str) -> Tensor:
        whole = to_local(self._stored(kind, name), REPLICATED)
        return whole.reshape(self._values.shape) if kind.startswith("moment") else whole

    def own_slot(self, kind: str, name: str) -> Tensor:
        """Unlike `slot`, this gathers nothing: of a moment, it has only the elements in `own_range`."""
        return local_value(self._stored(kind, name))

    @property
    def own_range(self) -> range:
        """The elements of the flattened weight whose moments this rank keeps."""
        return own_region(self._stored("moment1", self._name))[0]

    def _flat_on_mesh(self, values: Tensor) -> Any:
        return from_local(values.detach().reshape([-1]), self._mesh, REPLICATED)

    def _parameter(self, values: Tensor) -> Any:
        return dist.shard_tensor(super()._parameter(values.detach().reshape([-1])), self._mesh, [REPLICATED])

    def _wrapped(self, adamw: Any) -> Any:
        dist.set_mesh(self._mesh)  # shard_optimizer prefers the global mesh to the one that it is given
        return dist.shard_optimizer(adamw, dist.ShardingStage1("sharding", self._mesh))
