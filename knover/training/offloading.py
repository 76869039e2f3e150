"""Trading time for device memory: what a layer saves for the backward pass waits in host memory.

On a CPU the same copies are made, and save nothing.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from knover.runtime.dist_tensors import from_local, local_value


class Activation:
    """A tensor that the backward pass needs. It holds the values alone, and so keeps no autograd graph alive.

    Paddle remembers a saved tensor's strides and offset, and takes only the buffer of the one that it gets back. So
    what moves is the stretch of the buffer from the tensor's first value to its last. It returns to the same offset.
    """

    def __init__(self, tensor: Any) -> None:
        values: Any = local_value(tensor).detach()
        self._values, self._place, self._is_on_host = values, values.place, False
        self._shape, self._strides, self._offset_bytes = values.shape, values.get_strides(), values._offset()
        self._stop_gradient = tensor.stop_gradient
        # The mesh and the placement point into the tensor, and would not outlive it.
        self._distribution = deepcopy((tensor.process_mesh, tensor.placements[0])) if tensor.is_dist() else None

    def move_to_host(self, copies: dict[tuple[Any, ...], Tensor]) -> None:
        """`copies` has those already made, since several operations often save the same tensor."""
        if math.prod(self._shape) <= 1 or min(self._strides) < 0:
            return
        length = 1 + sum((size - 1) * stride for size, stride in zip(self._shape, self._strides, strict=True))
        key = (self._values.data_ptr(), self._values.dtype, length)
        if key not in copies:
            copies[key] = _host_copy(self._values.as_strided([length], [1], self._offset_bytes))
        self._values, self._is_on_host = copies[key], True

    def restored(self) -> Tensor:
        tensor: Tensor = self._from_host() if self._is_on_host else self._values.detach()
        if self._distribution:
            tensor = from_local(tensor, *self._distribution)
        tensor.stop_gradient = self._stop_gradient
        return tensor

    def _from_host(self) -> Tensor:
        buffer: Tensor = self._values._copy_to(self._place, True)
        if self._offset_bytes:
            unused = paddle.empty([self._offset_bytes // buffer.element_size()], buffer.dtype)
            buffer = paddle.concat([unused, buffer])
        return buffer.as_strided(self._shape, self._strides, self._offset_bytes)


class Offloader:
    """What the operations inside `with Offloader():` save goes to the host at the block's end. Weights stay."""

    def __init__(self) -> None:
        self._activations: list[Activation] = []
        self._hooks = ExitStack()

    def __enter__(self) -> "Offloader":
        self._set_hooks()
        return self

    def __exit__(self, *_error: object) -> None:
        self._hooks.close()
        _move_to_host(self._activations)
        self._activations.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Paddle allows one pair of hooks at a time, and its recomputation has a pair too."""
        self._hooks.close()
        yield
        self._set_hooks()

    def _set_hooks(self) -> None:
        self._hooks.enter_context(paddle.autograd.saved_tensors_hooks(self._pack, _unpack))

    def _pack(self, tensor: Tensor | None) -> Callable[[], Tensor | None]:
        if tensor is None or tensor.persistable:  # an input that is absent, or a weight
            return lambda: tensor
        activation = Activation(tensor)
        self._activations.append(activation)
        return activation.restored


def recompute_from_host(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Paddle's recomputation holds on to its inputs, past the hooks. So the function fetches them itself."""
    on_device, activations = list(inputs), [Activation(item) for item in inputs]

    def run(_stand_in: Tensor) -> Tensor:
        arguments = on_device.copy() or [activation.restored() for activation in activations]
        on_device.clear()
        return function(*arguments)

    stand_in = paddle.zeros([])
    stand_in.stop_gradient = False  # Paddle warns of a recomputation with no input that needs a gradient
    output: Tensor = recompute(run, stand_in, use_reentrant=False)
    _move_to_host(activations)
    return output


def _unpack(restore: Callable[[], Tensor | None]) -> Tensor | None:
    return restore()


def _move_to_host(activations: Iterable[Activation]) -> None:
    copies: dict[tuple[Any, ...], Tensor] = {}
    for activation in activations:
        activation.move_to_host(copies)


def _host_copy(values: Any) -> Tensor:
    """A GPU copies faster to and from pinned memory. Paddle's allocator keeps that for the next step."""
    copy: Tensor = values.pin_memory() if values.place.is_gpu_place() else values._copy_to(paddle.CPUPlace(), True)
    return copy
