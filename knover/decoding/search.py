"""Choosing tokens: top-k and top-p sampling, and beam search."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from knover.backends.base import Logits
from knover.common.seeds import random_stream
from knover.config.decoding_options import DecodingOptions
from knover.data.batch import Ints, as_ints
from knover.decoding.constraints import Constraints
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.log_probs import LogProbs, log_probs_of
from knover.runtime.tensors import Floats


class Strategy(Protocol):
    def start(self) -> list[Hypothesis]: ...

    def step(
        self, live: list[Hypothesis], log_probs: LogProbs, parents: Ints, done: list[Hypothesis]
    ) -> list[Hypothesis]:
        """All the hypotheses that remain: the live ones, each a token longer, and those that were done.

        Live hypothesis i has row i of `log_probs`, and continues sequence parents[i] of the search.
        """


class Search:
    """The hypotheses of some prompts, until each has ended or has reached its prompt's limit."""

    def __init__(
        self,
        strategy: Strategy,
        constraints: Constraints,
        limits: Sequence[int],
        has_ended: Callable[[tuple[int, ...]], bool],
    ) -> None:
        """`limits`: for each prompt, the most tokens in a reply."""
        self.live = strategy.start()
        self.done: list[Hypothesis] = []
        self.num_sequences = len(limits)
        """Those that it has in the session: at first one for each prompt, and then one for each live hypothesis."""
        self._parents = as_ints(hypothesis.prompt for hypothesis in self.live)
        self._strategy = strategy
        self._constraints = constraints
        self._limits = limits
        self._has_ended = has_ended

    def step(self, logits: Logits) -> None:
        """`logits` is [num_sequences, vocab_size]."""
        edits = self._constraints.edits(self.live, vocab_size=logits.shape[1])
        log_probs = log_probs_of(logits, self._parents, edits)
        remaining = self._strategy.step(self.live, log_probs, self._parents, self.done)
        self.live, self.done = [], []
        for hypothesis in remaining:
            ids = hypothesis.token_ids
            if len(ids) >= self._limits[hypothesis.prompt] or self._has_ended(ids):
                self.done.append(hypothesis)
            else:
                self.live.append(hypothesis)
        self.num_sequences = len(self.live)
        self._parents = np.arange(self.num_sequences)

    def cancel(self) -> None:
        self.live = []


class Sampling:
    """Each sample has its own random stream, so it does not depend on what else is in the batch."""

    def __init__(self, seeds: Sequence[int], options: DecodingOptions) -> None:
        self._options = options
        self._streams = [[random_stream(seed, sample) for sample in range(options.num_samples)] for seed in seeds]

    def start(self) -> list[Hypothesis]:
        samples = range(self._options.num_samples)
        return [Hypothesis(prompt, sample) for prompt in range(len(self._streams)) for sample in samples]

    def step(
        self, live: list[Hypothesis], log_probs: LogProbs, parents: Ints, done: list[Hypothesis]
    ) -> list[Hypothesis]:
        draws = np.array([self._streams[item.prompt][item.sample].random() for item in live])
        tokens, token_log_probs, choices = self._sample(log_probs, draws)
        extended = [
            hypothesis.extended(tokens[row, choice], token_log_probs[row, choice], parents[row])
            for row, (hypothesis, choice) in enumerate(zip(live, choices, strict=True))
        ]
        return done + extended

    def _sample(self, log_probs: LogProbs, draws: NDArray[np.float64]) -> tuple[Ints, Floats, Ints]:
        """The likeliest tokens, their log-probabilities, and for each row the index of the one that its draw picks."""
        options = self._options
        if options.decoding_strategy == "topp_sampling" and options.topp == 1:
            # No token is cut off, so the tokens need sorting only as far as the one that is picked.
            targets = draws * np.minimum(log_probs.total_mass(), 1)
            tokens, token_log_probs = top_mass(log_probs, targets.max())
            return tokens, token_log_probs, _first_beyond(_probabilities(token_log_probs), targets)

        if options.decoding_strategy == "topp_sampling":
            tokens, token_log_probs = top_mass(log_probs, options.topp)
            weights = nucleus(_probabilities(token_log_probs), options.topp)
        else:
            tokens, token_log_probs = log_probs.top_k(options.topk)
            weights = _probabilities(token_log_probs)
            if options.decoding_strategy == "topk_topp_sampling":
                weights = nucleus(weights / weights.sum(axis=1, keepdims=True), options.topp)
        return tokens, token_log_probs, _first_beyond(weights, draws * weights.sum(axis=1))


class BeamSearch:
    def __init__(self, num_prompts: int, options: DecodingOptions) -> None:
        self._num_prompts = num_prompts
        self._options = options

    def start(self) -> list[Hypothesis]:
        return [Hypothesis(prompt) for prompt in range(self._num_prompts)]

    def step(
        self, live: list[Hypothesis], log_probs: LogProbs, parents: Ints, done: list[Hypothesis]
    ) -> list[Hypothesis]:
        beam_size = self._options.beam_size
        by_prompt = defaultdict(list)
        for hypothesis in done:
            by_prompt[hypothesis.prompt].append(hypothesis)
        tokens, token_log_probs = log_probs.top_k(beam_size)
        for row, hypothesis in enumerate(live):
            for token, log_prob in zip(tokens[row], token_log_probs[row], strict=True):
                if log_prob > -np.inf:
                    by_prompt[hypothesis.prompt].append(hypothesis.extended(token, log_prob, parents[row]))
        kept = []
        for prompt in sorted(by_prompt):
            kept += sorted(by_prompt[prompt], key=lambda item: -item.score(self._options))[:beam_size]
        return kept


def top_mass(log_probs: LogProbs, mass: float) -> tuple[Ints, Floats]:
    """As `top_k`, with k so large that every row's tokens have at least this probability together."""
    k = 64
    while True:  # most steps need only a few of the tokens sorted
        tokens, token_log_probs = log_probs.top_k(k)
        if k >= log_probs.vocab_size or _probabilities(token_log_probs).sum(axis=1).min() >= mass:
            return tokens, token_log_probs
        k *= 8


def nucleus(sorted_weights: NDArray[np.float64], p: float) -> NDArray[np.float64]:
    """Zero the weight of every token that has a mass of at least p before it."""
    mass_before = np.cumsum(sorted_weights, axis=1) - sorted_weights
    return np.where(mass_before < p, sorted_weights, 0.0)


def _probabilities(log_probs: Floats) -> NDArray[np.float64]:
    return np.exp(log_probs.astype(np.float64))


def _first_beyond(weights: NDArray[np.float64], targets: NDArray[np.float64]) -> Ints:
    """For each row, the first index at which the cumulative weight exceeds its target."""
    indices: Ints = (np.cumsum(weights, axis=1) > targets[:, None]).argmax(axis=1)
    return indices
