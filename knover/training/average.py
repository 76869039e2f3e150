"""An exponential moving average of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import paddle
from paddle import Tensor


class WeightAverage:
    """It starts as a copy of the model's weights."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self._decay = decay
        self._parameters = parameters
        self.weights = {name: weight.detach().clone() for name, weight in self._parameters.items()}

    def update(self) -> None:
        with paddle.no_grad():
            for name, weight in self._parameters.items():
                self.weights[name].add_((weight - self.weights[name]).scale_(1 - self._decay))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model, and afterwards the weights that are being trained."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, weight in self._parameters.items():
            held = weight.detach().clone()
            weight.set_value(self.weights[name])
            self.weights[name] = held
