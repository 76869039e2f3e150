import paddle
import pytest
from paddle import nn

from knover.runtime.backward_order import in_strict_order, together


class Noted(nn.Layer):
    """Notes its name when the backward pass reaches it."""

    def __init__(self, name, notes):
        super().__init__()
        self.name, self.notes = name, notes

    def forward(self, values):
        result = values * 2.0
        result.register_hook(lambda _: self.notes.append(self.name))
        return result


def visited(extra_operations, is_strict):
    notes, start = [], paddle.to_tensor([1.0], stop_gradient=False)
    branches = [Noted(name, notes) for name in "ab"]
    with in_strict_order(branches if is_strict else []):
        results = [branch(start) for branch in branches]
    for index, count in enumerate(extra_operations):
        for _ in range(count):
            results[index] = results[index] + 1.0
    paddle.add_n(results).backward()
    assert start.grad.item() == 4
    return "".join(notes)


def test_the_order_no_longer_depends_on_the_lengths_of_the_branches():
    lengths = [(3, 0), (0, 3)]
    assert [visited(extra, is_strict=False) for extra in lengths] == ["ba", "ab"]
    assert [visited(extra, is_strict=True) for extra in lengths] == ["ba", "ba"]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_together_changes_no_value_and_no_gradient(is_frozen):
    vector, scalar = paddle.to_tensor([1.0, 2.0], stop_gradient=is_frozen), paddle.to_tensor(3.0, stop_gradient=False)
    first, second = together(vector, scalar)
    product = (first * second).sum()
    product.backward()
    assert (product.item(), scalar.grad.item()) == (9, 3)
    assert vector.grad is None if is_frozen else vector.grad.tolist() == [3, 3]
