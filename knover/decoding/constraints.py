"""From logits to the log-probabilities that a search chooses from."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from knover.common.errors import UserError
from knover.config.decoding_options import DecodingOptions
from knover.data.batch import Ints, as_ints
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.hypothesis import Hypothesis
from knover.runtime.tensors import Floats

# Finite, so that something is left to choose even if blocking bars every real token.
_BARRED = -1e9

Continuations = dict[tuple[int, ...], list[int]]


def barred_ids(tokenizer: Tokenizer, vocab_size: int, ignore_unk: bool) -> Ints:
    """What is never generated: MASK, perhaps UNK, and the ids that the tokenizer lacks."""
    special = {tokenizer.mask_id, tokenizer.unk_id if ignore_unk else None}
    return as_ints(
        token_id for token_id in range(vocab_size) if token_id in special or token_id not in tokenizer.tokens
    )


class Constraints:
    def __init__(self, prompts: Sequence[Record], barred: Ints, tokenizer: Tokenizer, options: DecodingOptions) -> None:
        self._prompts = prompts
        self._barred = barred
        self._stop_ids = [ending[0] for ending in tokenizer.endings if len(ending) == 1]
        self._options = options
        self._least_lengths = [max(options.min_dec_len, options.min_total_len - len(prompt)) for prompt in prompts]
        size = options.ngram_blocking
        self._in_context = [_continuations(prompt.context_turns(tokenizer.eos_id), size) for prompt in prompts if size]

    def log_probabilities(self, logits: Floats, hypotheses: Sequence[Hypothesis]) -> Floats:
        """`logits` has one row for each hypothesis, and is overwritten."""
        if not np.isfinite(logits).all():
            raise UserError("The model's logits are not finite. Use an earlier checkpoint, or set use_amp=false.")
        if (penalty := self._options.repetition_penalty) != 1:
            for scores, hypothesis in zip(logits, hypotheses, strict=True):
                seen = [*self._prompts[hypothesis.prompt].token_ids, *hypothesis.token_ids]
                scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        length = len(hypotheses[0].token_ids)
        too_short = [row for row, item in enumerate(hypotheses) if length < self._least_lengths[item.prompt]]
        logits[np.ix_(as_ints(too_short), as_ints(self._stop_ids))] = _BARRED
        if self._options.ngram_blocking:
            for row, hypothesis in enumerate(hypotheses):
                logits[row, self._would_repeat(hypothesis)] = _BARRED
        logits[:, self._barred] = -np.inf
        logits -= logits.max(axis=1, keepdims=True)
        if self._options.temperature != 1:
            with np.errstate(over="ignore"):
                logits /= self._options.temperature
        logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return logits

    def _would_repeat(self, hypothesis: Hypothesis) -> list[int]:
        size = self._options.ngram_blocking
        reply = [*self._prompts[hypothesis.prompt].reply_ids, *hypothesis.token_ids]
        if len(reply) < size - 1:
            return []
        tail = tuple(reply[len(reply) - (size - 1) :])
        return self._in_context[hypothesis.prompt].get(tail, []) + _continuations([reply], size).get(tail, [])


def _continuations(turns: Sequence[Sequence[int]], size: int) -> Continuations:
    """For the start of each n-gram, the tokens that completed it."""
    continuations = defaultdict(list)
    for turn in turns:
        for end in range(size - 1, len(turn)):
            continuations[tuple(turn[end - size + 1 : end])].append(turn[end])
    return continuations
