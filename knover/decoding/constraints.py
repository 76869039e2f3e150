"""Which tokens may not come next, or are penalised: minimum lengths, n-gram blocking and the repetition penalty."""

from collections import defaultdict
from collections.abc import Sequence

from knover.config.decoding_options import DecodingOptions
from knover.data.batch import Ints, as_ints
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.log_probs import LogitEdits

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
        self._min_lengths = [max(options.min_dec_len, options.min_total_len - len(prompt)) for prompt in prompts]
        self._context_ngrams: list[NgramEndings] = []
        if size := options.ngram_blocking:
            self._context_ngrams = [_ngram_endings(prompt.context_turns(tokenizer.eos_id), size) for prompt in prompts]

    def edits(self, hypotheses: Sequence[Hypothesis], vocab_size: int) -> LogitEdits:
        """For logits that have a row for each hypothesis."""
        options = self._options
        penalized: list[int] = []
        blocked: list[int] = []
        for row, hypothesis in enumerate(hypotheses):
            offset = row * vocab_size
            if options.repetition_penalty != 1:
                seen = {*self._prompts[hypothesis.prompt].token_ids, *hypothesis.token_ids}
                penalized += [offset + token_id for token_id in seen]
            if len(hypothesis.token_ids) < self._min_lengths[hypothesis.prompt]:
                blocked += [offset + token_id for token_id in self._stop_ids]
            if options.ngram_blocking:
                blocked += [offset + token_id for token_id in self._would_repeat(hypothesis)]
        return LogitEdits(
            as_ints(penalized), options.repetition_penalty, as_ints(blocked), self._barred, options.temperature
        )

    def _would_repeat(self, hypothesis: Hypothesis) -> list[int]:
        """The tokens that would complete an n-gram which the context or the reply already has."""
        size = self._options.ngram_blocking
        reply = [*self._prompts[hypothesis.prompt].reply_ids, *hypothesis.token_ids]
        if len(reply) < size - 1:
            return []
        tail = tuple(reply[len(reply) - (size - 1) :])
        return self._context_ngrams[hypothesis.prompt].get(tail, []) + _ngram_endings([reply], size).get(tail, [])


def _ngram_endings(turns: Sequence[Sequence[int]], size: int) -> NgramEndings:
    endings = defaultdict(list)
    for turn in turns:
        for end in range(size - 1, len(turn)):
            endings[tuple(turn[end - size + 1 : end])].append(turn[end])
    return endings
