"""Choosing tokens: top-k, top-p and beam search, on NumPy arrays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from knover.common.seeds import random_stream
from knover.config.decoding_options import DecodingOptions
from knover.data.batch import Ints, as_ints
from knover.decoding.constraints import Constraints
from knover.decoding.hypothesis import Hypothesis
from knover.runtime.tensors import Floats


class Strategy(Protocol):
    def start(self) -> list[Hypothesis]: ...

    def step(self, live: list[Hypothesis], log_probs: Floats, rows: Ints, done: list[Hypothesis]) -> list[Hypothesis]:
        """All the hypotheses that remain: the live ones, each a token longer, and those that were done."""


class Search:
    """The hypotheses of some prompts, until each has ended or has reached its prompt's limit."""

    def __init__(
        self,
        strategy: Strategy,
        constraints: Constraints,
        limits: Sequence[int],
        has_ended: Callable[[tuple[int, ...]], bool],
    ) -> None:
        self.live = strategy.start()
        self.done: list[Hypothesis] = []
        self.num_rows = len(limits)
        """In the session: at first one for each prompt, and then one for each live hypothesis."""
        self._rows = as_ints(hypothesis.prompt for hypothesis in self.live)
        self._strategy = strategy
        self._constraints = constraints
        self._limits = limits
        self._has_ended = has_ended

    def step(self, logits: Floats) -> None:
        """`logits` are those of its own rows."""
        log_probs = self._constraints.log_probabilities(logits[self._rows], self.live)
        remaining = self._strategy.step(self.live, log_probs, self._rows, self.done)
        self.live, self.done = [], []
        for hypothesis in remaining:
            ids = hypothesis.token_ids
            is_done = len(ids) >= self._limits[hypothesis.prompt] or self._has_ended(ids)
            (self.done if is_done else self.live).append(hypothesis)
        self.num_rows = len(self.live)
        self._rows = np.arange(self.num_rows)

    def cancel(self) -> None:
        self.live = []


class Sampling:
    """Each sample draws from its own stream, so neither its batch nor its neighbours can change it."""

    def __init__(self, seeds: Sequence[int], options: DecodingOptions) -> None:
        self._options = options
        self._streams = [[random_stream(seed, sample) for sample in range(options.num_samples)] for seed in seeds]

    def start(self) -> list[Hypothesis]:
        samples = range(self._options.num_samples)
        return [Hypothesis(prompt, sample) for prompt in range(len(self._streams)) for sample in samples]

    def step(self, live: list[Hypothesis], log_probs: Floats, rows: Ints, done: list[Hypothesis]) -> list[Hypothesis]:
        options = self._options
        if options.decoding_strategy == "topp_sampling":
            tokens, weights = top_p(log_probs, options.topp)
        else:
            tokens, weights = top_k(log_probs, options.topk)
        if options.decoding_strategy == "topk_topp_sampling":
            weights = _nucleus(weights / weights.sum(axis=1, keepdims=True), options.topp)
        draws = np.array([self._streams[item.prompt][item.sample].random() for item in live])
        cumulative = np.cumsum(weights, axis=1)
        chosen = tokens[np.arange(len(live)), (cumulative > draws[:, None] * cumulative[:, -1:]).argmax(axis=1)]
        return done + [
            hypothesis.extended(token, scores[token], row)
            for hypothesis, token, scores, row in zip(live, chosen, log_probs, rows, strict=True)
        ]


class BeamSearch:
    def __init__(self, num_prompts: int, options: DecodingOptions) -> None:
        self._num_prompts = num_prompts
        self._options = options

    def start(self) -> list[Hypothesis]:
        return [Hypothesis(prompt) for prompt in range(self._num_prompts)]

    def step(self, live: list[Hypothesis], log_probs: Floats, rows: Ints, done: list[Hypothesis]) -> list[Hypothesis]:
        width = self._options.beam_size
        contenders = defaultdict(list)
        for hypothesis in done:
            contenders[hypothesis.prompt].append(hypothesis)
        for hypothesis, tokens, scores, row in zip(live, _likeliest(log_probs, width), log_probs, rows, strict=True):
            contenders[hypothesis.prompt] += [
                hypothesis.extended(token, scores[token], row) for token in tokens if scores[token] > -np.inf
            ]
        return [
            hypothesis
            for prompt in sorted(contenders)
            for hypothesis in sorted(contenders[prompt], key=lambda item: -item.score(self._options))[:width]
        ]


def top_k(log_probs: Floats, k: int) -> tuple[Ints, NDArray[np.float64]]:
    """The tokens to sample from, likeliest first, and their probabilities."""
    tokens = _likeliest(log_probs, k)
    return tokens, np.exp(np.take_along_axis(log_probs, tokens, axis=1).astype(np.float64))


def top_p(log_probs: Floats, p: float) -> tuple[Ints, NDArray[np.float64]]:
    """The same, with weight 0 from the first token that has mass p before it."""
    size = 64
    while True:  # most steps need only a few of the tokens sorted
        tokens, weights = top_k(log_probs, size)
        if size >= log_probs.shape[1] or weights.sum(axis=1).min() >= p:
            return tokens, _nucleus(weights, p)
        size *= 8


def _nucleus(weights: NDArray[np.float64], p: float) -> NDArray[np.float64]:
    return np.where(np.cumsum(weights, axis=1) - weights < p, weights, 0.0)


def _likeliest(log_probs: Floats, k: int) -> Ints:
    if k == 1:
        return np.asarray(log_probs.argmax(axis=1, keepdims=True))
    k = min(k, log_probs.shape[1])
    tokens = np.sort(np.argpartition(log_probs, -k, axis=1)[:, -k:], axis=1)
    order = np.argsort(-np.take_along_axis(log_probs, tokens, axis=1), axis=1, kind="stable")
    return np.take_along_axis(tokens, order, axis=1)
