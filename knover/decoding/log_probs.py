"""From logits to log-probabilities, and their top k: in NumPy, or on the device where a GPU left the logits.

A row of a large vocabulary takes milliseconds to copy and to sort on the host, so a GPU sends only the top k.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from knover.backends.base import Logits
from knover.common.errors import UserError
from knover.data.batch import Ints
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.token_logprobs import TokenLogprob
from knover.models.layout import Bools
from knover.runtime.tensors import Floats, take, tensor

if TYPE_CHECKING:
    from paddle import Tensor

# Finite, so that something is left to choose even if every real token is blocked.
_BLOCKED = -1e9
_NO_INDICES = np.empty(0, np.int64)


class LogitEdits(NamedTuple):
    """What to do to [hypotheses, vocab_size] logits. `penalized`, `blocked` and `biased` index them flattened."""

    penalized: Ints
    repetition_penalty: float
    blocked: Ints
    """These are chosen only if nothing else is left."""
    barred_ids: Ints
    """These tokens are never chosen."""
    temperature: float
    biased: Ints = _NO_INDICES
    """Each index occurs once."""
    biases: Floats = np.empty(0, np.float32)
    """What is added there, after the repetition penalty."""
    allowed: Bools | None = None
    """[hypotheses, vocab_size]: what a grammar allows. Other tokens are never chosen."""


_NO_EDITS = LogitEdits(_NO_INDICES, 1.0, _NO_INDICES, _NO_INDICES, 1.0)


class LogProbs(Protocol):
    vocab_size: int

    def top_k(self, k: int) -> tuple[Ints, Floats]:
        """Each row's likeliest tokens, likeliest first, and their log-probabilities. Both are [hypotheses, k]."""

    def total_mass(self) -> NDArray[np.float64]:
        """[hypotheses]: the sum of each row's probabilities, which is 1 but for rounding."""

    def at(self, token_ids: Ints) -> Floats:
        """[hypotheses]: the log-probability of one token in each row."""


def log_probs_of(logits: Logits, rows: Ints, edits: LogitEdits) -> LogProbs:
    """Of these rows of the logits, which are left as they are."""
    if isinstance(logits, np.ndarray):
        return HostLogProbs.of(logits[rows], edits)
    return DeviceLogProbs.of(take(logits, rows), edits)


def token_logprobs(
    logits: Logits, rows: Ints, token_ids: Ints, num_top: int, tokenizer: Tokenizer
) -> list[TokenLogprob]:
    """For each i, the unedited log-probability of token_ids[i] in row rows[i], and that row's likeliest tokens."""
    log_probs = log_probs_of(logits, rows, _NO_EDITS)
    own = log_probs.at(token_ids).tolist()
    top_ids, top_values = (array[:, :num_top].tolist() for array in log_probs.top_k(max(num_top, 1)))
    found = []
    for row, token_id in enumerate(token_ids.tolist()):
        rivals = zip(top_ids[row], top_values[row], strict=True)
        top = tuple(TokenLogprob(rival, tokenizer.bytes_of(rival), value) for rival, value in rivals)
        found.append(TokenLogprob(token_id, tokenizer.bytes_of(token_id), own[row], top))
    return found


def rows_of(logits: Logits, rows: Ints) -> Logits:
    return logits[rows] if isinstance(logits, np.ndarray) else take(logits, rows)


def concatenate(parts: Sequence[Logits]) -> Logits:
    tensors = [part for part in parts if not isinstance(part, np.ndarray)]
    if not tensors:
        return np.concatenate(parts)
    import paddle

    return paddle.concat(tensors)


class HostLogProbs:
    def __init__(self, values: Floats) -> None:
        self.values = values
        self.vocab_size = values.shape[1]

    @classmethod
    def of(cls, logits: Floats, edits: LogitEdits) -> HostLogProbs:
        """Overwrites `logits`."""
        if not np.isfinite(logits).all():
            raise _not_finite()
        repeated, penalty = logits.take(edits.penalized), edits.repetition_penalty
        logits.put(edits.penalized, np.where(repeated > 0, repeated / penalty, repeated * penalty))
        logits.put(edits.biased, logits.take(edits.biased) + edits.biases)
        logits.put(edits.blocked, _BLOCKED)
        if edits.allowed is not None:
            logits[~edits.allowed] = -np.inf
        logits[:, edits.barred_ids] = -np.inf
        logits -= logits.max(axis=1, keepdims=True)
        if edits.temperature != 1:
            with np.errstate(over="ignore"):
                logits /= edits.temperature
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return cls(logits)

    def top_k(self, k: int) -> tuple[Ints, Floats]:
        k = min(k, self.vocab_size)
        if k == 1:
            tokens = self.values.argmax(axis=1, keepdims=True)
        else:
            tokens = np.argpartition(self.values, -k, axis=1)[:, -k:]
        return _likeliest_first(tokens, np.take_along_axis(self.values, tokens, axis=1))

    def total_mass(self) -> NDArray[np.float64]:
        total: NDArray[np.float64] = np.exp(self.values, dtype=np.float64).sum(axis=1)
        return total

    def at(self, token_ids: Ints) -> Floats:
        return self.values[np.arange(len(token_ids)), token_ids]


class DeviceLogProbs:
    def __init__(self, values: Tensor) -> None:
        self._values = values
        self.vocab_size = values.shape[1]

    @classmethod
    def of(cls, logits: Tensor, edits: LogitEdits) -> DeviceLogProbs:
        import paddle

        if not paddle.isfinite(logits).all().item():
            raise _not_finite()
        flat = logits.flatten()
        if len(edits.penalized):
            repeated, penalty = take(flat, edits.penalized), edits.repetition_penalty
            penalized = paddle.where(repeated > 0, repeated / penalty, repeated * penalty)
            flat = paddle.scatter(flat, tensor(edits.penalized), penalized)
        if len(edits.biased):
            flat = paddle.scatter(flat, tensor(edits.biased), take(flat, edits.biased) + tensor(edits.biases))
        logits = _filled(flat, edits.blocked, _BLOCKED).reshape(logits.shape)
        if edits.allowed is not None:
            logits = paddle.where(tensor(edits.allowed), logits, paddle.full_like(logits, -np.inf))
        logits = logits + _filled(paddle.zeros([logits.shape[1]], "float32"), edits.barred_ids, -np.inf)
        logits = (logits - logits.max(axis=1, keepdim=True)) / paddle.full([], edits.temperature, "float32")
        return cls(logits - logits.exp().sum(axis=1, keepdim=True).log())

    def top_k(self, k: int) -> tuple[Ints, Floats]:
        log_probs, tokens = self._values.topk(min(k, self.vocab_size), axis=1)
        return _likeliest_first(tokens.numpy(), log_probs.numpy())

    def total_mass(self) -> NDArray[np.float64]:
        total: NDArray[np.float64] = self._values.astype("float64").exp().sum(axis=1).numpy()
        return total

    def at(self, token_ids: Ints) -> Floats:
        values: Floats = take(self._values.flatten(), np.arange(len(token_ids)) * self.vocab_size + token_ids).numpy()
        return values


def _filled(values: Tensor, indices: Ints, value: float) -> Tensor:
    import paddle

    if not len(indices):
        return values
    return paddle.scatter(values, tensor(indices), paddle.full([len(indices)], value, "float32"))


def _likeliest_first(tokens: Ints, log_probs: Floats) -> tuple[Ints, Floats]:
    """Of two tokens that are equally likely, the lower id comes first."""
    order = np.lexsort((tokens, -log_probs), axis=1)
    return np.take_along_axis(tokens, order, axis=1), np.take_along_axis(log_probs, order, axis=1)


def _not_finite() -> UserError:
    return UserError("The model's logits are not finite. Use an earlier checkpoint, or set use_amp=false.")
