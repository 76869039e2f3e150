"""Cross-entropy over a vocabulary, without holding the logits of all the labels at once.

The logits of 2,048 labels over 152,064 tokens take 1.2 GB, and autograd would keep three such tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from knover.data.batch import Ints
from knover.runtime import kernels
from knover.runtime.tensors import tensor

LOGITS_PER_CHUNK = 2**25
"""128 MB in float32. Smaller chunks would make the products too thin to be efficient."""

Head = Callable[[Tensor], Tensor]
"""From hidden states, [labels, hidden_size], to logits, [labels, vocab_size]."""


class TokenLosses(NamedTuple):
    losses: Tensor
    """[labels]: each label's negative log-probability."""
    num_correct: Tensor
    """How many of the labels are the likeliest token."""


def labels_per_chunk(vocab_size: int) -> int:
    return max(LOGITS_PER_CHUNK // vocab_size, 1)


def chunked_cross_entropy(head: Head, hidden: Tensor, label_ids: Ints, vocab_size: int) -> TokenLosses:
    """The losses, and their gradients, are those of `cross_entropy(head(hidden), label_ids)`."""
    chunk_size = labels_per_chunk(vocab_size)
    labels = tensor(label_ids)
    if len(label_ids) <= chunk_size:
        return TokenLosses(*_plain_losses(head, hidden, labels))

    if not paddle.is_grad_enabled():
        losses_of = _plain_losses
    elif _is_frozen(head, hidden):
        losses_of = _losses_with_early_grad
    else:
        losses_of = _recomputed_losses
    sizes = [min(chunk_size, len(label_ids) - start) for start in range(0, len(label_ids), chunk_size)]
    *chunks, last_chunk = zip(paddle.split(hidden, sizes), paddle.split(labels, sizes), strict=True)
    results = [losses_of(head, *chunk) for chunk in chunks]
    # The backward pass starts with the last chunk, so keeping its logits costs no more memory than making them again.
    results.append(_plain_losses(head, *last_chunk))
    losses, counts = zip(*results, strict=True)
    return TokenLosses(paddle.concat(losses), paddle.stack(counts).sum())


def _plain_losses(head: Head, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    losses, likeliest = kernels.cross_entropy(head(hidden), labels)
    return losses, (likeliest == labels).astype("float32").sum()


def _recomputed_losses(head: Head, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The logits are dropped, and computed again in the backward pass."""
    if hidden.stop_gradient:  # only the head is trained; Paddle would warn at every step
        hidden = hidden.detach()
        hidden.stop_gradient = False
    result: tuple[Tensor, Tensor] = recompute(partial(_plain_losses, head), hidden, labels, use_reentrant=False)
    return result


def _losses_with_early_grad(head: Head, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For a frozen head, whose logits need not be computed twice.

    A loss depends on its own hidden state alone, so its gradient can be taken now and scaled in the backward pass.
    """
    constant = hidden.detach()
    leaf = hidden.detach()
    leaf.stop_gradient = False
    losses, num_correct = _plain_losses(head, leaf, labels)
    (grad,) = paddle.grad(losses.sum(), leaf)  # [labels, hidden_size]
    zero_with_that_grad = ((hidden - constant) * grad).astype("float32").sum(axis=-1)
    return losses.detach() + zero_with_that_grad, num_correct


def _is_frozen(head: Head, hidden: Tensor) -> bool:
    """Asks autograd, so that the answer also holds for a head that a plugin has changed."""
    return bool(head(hidden[:1].detach()).stop_gradient)
