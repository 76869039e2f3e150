"""Which tokens may not come next, or are penalised: minimum lengths, n-gram blocking, penalties, biases, grammars."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from knover.config.decoding_options import DecodingOptions
from knover.data.batch import Ints, as_ints
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.controls import logit_biases
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.log_probs import LogitEdits
from knover.models.layout import Bools

NgramEndings = dict[tuple[int, ...], list[int]]
"""For the first n - 1 tokens of each n-gram, the tokens that completed it."""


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
        self._biases = logit_biases(options)
        self._min_lengths = [max(options.min_dec_len, options.min_total_len - len(prompt)) for prompt in prompts]
        self._context_ngrams: list[NgramEndings] = []
        if size := options.ngram_blocking:
            self._context_ngrams = [_ngram_endings(prompt.context_turns(tokenizer.eos_id), size) for prompt in prompts]

    def edits(self, hypotheses: Sequence[Hypothesis], vocab_size: int) -> LogitEdits:
        """For logits that have a row for each hypothesis."""
        options = self._options
        penalized: list[int] = []
        blocked: list[int] = []
        biases: dict[int, float] = {}
        for row, hypothesis in enumerate(hypotheses):
            offset = row * vocab_size
            if options.repetition_penalty != 1:
                seen = {*self._prompts[hypothesis.prompt].token_ids, *hypothesis.token_ids}
                penalized += [offset + token_id for token_id in seen]
            for token_id, bias in self._biases_of(hypothesis).items():
                biases[offset + token_id] = bias
            if options.ignore_eos or len(hypothesis.token_ids) < self._min_lengths[hypothesis.prompt]:
                blocked += [offset + token_id for token_id in self._stop_ids]
            if options.ngram_blocking:
                blocked += [offset + token_id for token_id in self._would_repeat(hypothesis)]
        return LogitEdits(
            as_ints(penalized),
            options.repetition_penalty,
            as_ints(blocked),
            self._barred,
            options.temperature or 1.0,  # at 0 the likeliest token is taken, and scored as the model has it
            as_ints(biases),
            np.fromiter(biases.values(), np.float32),
            _allowed_by_grammars(hypotheses, vocab_size),
        )

    def _biases_of(self, hypothesis: Hypothesis) -> dict[int, float]:
        """logit_bias, less the frequency and presence penalties of the tokens that the model has written."""
        options = self._options
        if not (options.frequency_penalty or options.presence_penalty):
            return self._biases
        biases = dict(self._biases)
        for token_id, count in Counter(hypothesis.token_ids).items():
            biases[token_id] = biases.get(token_id, 0.0) - count * options.frequency_penalty - options.presence_penalty
        return biases

    def _would_repeat(self, hypothesis: Hypothesis) -> list[int]:
        """The tokens that would complete an n-gram which the context or the reply already has."""
        size = self._options.ngram_blocking
        reply = [*self._prompts[hypothesis.prompt].reply_ids, *hypothesis.token_ids]
        if len(reply) < size - 1:
            return []
        tail = tuple(reply[len(reply) - (size - 1) :])
        return self._context_ngrams[hypothesis.prompt].get(tail, []) + _ngram_endings([reply], size).get(tail, [])


def _allowed_by_grammars(hypotheses: Sequence[Hypothesis], vocab_size: int) -> Bools | None:
    if not any(hypothesis.guide for hypothesis in hypotheses):
        return None
    allowed = np.ones((len(hypotheses), vocab_size), np.bool_)
    for row, hypothesis in enumerate(hypotheses):
        if hypothesis.guide:
            allowed[row] = hypothesis.guide.allowed()
    return allowed


def _ngram_endings(turns: Sequence[Sequence[int]], size: int) -> NgramEndings:
    endings = defaultdict(list)
    for turn in turns:
        for end in range(size - 1, len(turn)):
            endings[tuple(turn[end - size + 1 : end])].append(turn[end])
    return endings
