"""Choosing tokens: top-k, top-p and min-p sampling, and beam search."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from knover.backends.base import Logits
from knover.common.seeds import random_stream
from knover.config.decoding_options import DecodingOptions
from knover.data.batch import Ints, as_ints
from knover.data.tokenizers.base import Tokenizer
from knover.decoding.constraints import Constraints
from knover.decoding.guide import Guide
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.log_probs import LogProbs, log_probs_of, token_logprobs
from knover.decoding.pass_cost import GuessLimits
from knover.decoding.prompt_lookup import PromptLookup
from knover.runtime.tensors import Floats


class Strategy(Protocol):
    def start(self) -> list[Hypothesis]: ...

    def step(
        self, live: list[Hypothesis], log_probs: LogProbs, parents: Ints, done: list[Hypothesis]
    ) -> list[Hypothesis]:
        """All the hypotheses that remain: the live ones, each a token longer, and those that were done.

        Live hypothesis i has row i of `log_probs`, and continues sequence parents[i] of the search.
        """


class ReplyRules(NamedTuple):
    """What holds for the replies to one prompt."""

    max_length: int
    has_ended: Callable[[tuple[int, ...]], bool]
    guide: Guide | None = None
    lookup_ids: Sequence[int] = ()
    """The tokens in which prompt lookup searches. Without any, nothing is guessed."""


class Search:
    """The hypotheses of some prompts, until each has ended or has reached its prompt's limit."""

    def __init__(
        self,
        strategy: Strategy,
        constraints: Constraints,
        rules: Sequence[ReplyRules],
        tokenizer: Tokenizer,
        options: DecodingOptions,
    ) -> None:
        """`rules` has an item for each prompt."""
        guides = [rule.guide and rule.guide.with_room(rule.max_length) for rule in rules]
        self.live = [dataclasses.replace(item, guide=guides[item.prompt]) for item in strategy.start()]
        self.done: list[Hypothesis] = []
        self.num_sequences = len(rules)
        """In the session: at first one for each prompt, and then one for each live hypothesis and each guess."""
        self._parents = as_ints(hypothesis.prompt for hypothesis in self.live)
        self._guessed: dict[tuple[int, int], int] = {}
        """For a sequence and the token that was guessed to follow it, the sequence that has that token too."""
        self._lookups: dict[tuple[int, int], PromptLookup] = {}
        """By prompt and sample."""
        self._strategy = strategy
        self._constraints = constraints
        self._rules = rules
        self._tokenizer = tokenizer
        self._options = options

    def step(self, logits: Logits) -> int:
        """Extend each live hypothesis by a token, and by another for each right guess. Returns how many in all.

        `logits` is [num_sequences, vocab_size].
        """
        ready, sequences, waiting, count = self.live, self._parents, [], 0
        while ready:
            count += len(ready)
            extended = self._extend(ready, sequences, logits)
            ready, guessed = [], []
            for hypothesis in extended:
                sequence = self._guessed.get((hypothesis.parent, hypothesis.token_ids[-1]))
                if sequence is None:
                    waiting.append(hypothesis)
                else:
                    ready.append(hypothesis)
                    guessed.append(sequence)
            sequences = as_ints(guessed)
        self.live = waiting
        return count

    def prepare_pass(self, limits: GuessLimits) -> list[list[int]]:
        """The guesses that follow each live hypothesis. This numbers the sequences as the session will."""
        guesses = [self._guesses_after(hypothesis, limits) for hypothesis in self.live]
        self._guessed, parents, sequence = {}, [], 0
        for token_ids in guesses:
            parents.append(sequence)
            for token_id in token_ids:
                self._guessed[sequence, token_id] = sequence + 1
                sequence += 1
            sequence += 1
        self._parents, self.num_sequences = as_ints(parents), sequence
        return guesses

    def _guesses_after(self, hypothesis: Hypothesis, limits: GuessLimits) -> list[int]:
        rules = self._rules[hypothesis.prompt]
        most = min(limits.most, rules.max_length - len(hypothesis.token_ids) - 1)  # the last token is never fed
        if not rules.lookup_ids or not most:
            return []
        key = (hypothesis.prompt, hypothesis.sample)
        if key not in self._lookups:
            self._lookups[key] = PromptLookup(rules.lookup_ids)
        return self._lookups[key].guess(hypothesis.token_ids, most, limits.least_chance)

    def _extend(self, hypotheses: list[Hypothesis], sequences: Ints, logits: Logits) -> list[Hypothesis]:
        """Choose a token for each, from its sequence's logits. Returns those that go on, and adds the rest to done."""
        edits = self._constraints.edits(hypotheses, vocab_size=logits.shape[1])
        log_probs = log_probs_of(logits, sequences, edits)
        remaining = self._strategy.step(hypotheses, log_probs, sequences, self.done)

        done_before = set(map(id, self.done))
        self.done = [hypothesis for hypothesis in remaining if id(hypothesis) in done_before]
        extended = [self._guided(hypothesis) for hypothesis in remaining if id(hypothesis) not in done_before]
        if self._options.logprobs and extended:
            extended = self._with_logprobs(extended, logits)
        live = []
        for hypothesis in extended:
            rules, ids = self._rules[hypothesis.prompt], hypothesis.token_ids
            if len(ids) >= rules.max_length or rules.has_ended(ids):
                self.done.append(hypothesis)
            else:
                live.append(hypothesis)
        return live

    def _guided(self, hypothesis: Hypothesis) -> Hypothesis:
        """Move its guide past its new token. Close to the length limit, the guide may put another in its place."""
        if hypothesis.guide is None:
            return hypothesis
        ids = hypothesis.token_ids
        token_id, guide = hypothesis.guide.follow(ids[-1], room=self._rules[hypothesis.prompt].max_length - len(ids))
        return dataclasses.replace(hypothesis, token_ids=(*ids[:-1], token_id), guide=guide)

    def _with_logprobs(self, hypotheses: list[Hypothesis], logits: Logits) -> list[Hypothesis]:
        rows = as_ints(hypothesis.parent for hypothesis in hypotheses)
        token_ids = as_ints(hypothesis.token_ids[-1] for hypothesis in hypotheses)
        found = token_logprobs(logits, rows, token_ids, self._options.top_logprobs, self._tokenizer)
        return [
            dataclasses.replace(hypothesis, logprobs=(*hypothesis.logprobs, token))
            for hypothesis, token in zip(hypotheses, found, strict=True)
        ]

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
        if options.temperature == 0:
            return *log_probs.top_k(1), np.zeros(len(draws), np.int64)
        if options.decoding_strategy == "topp_sampling" and options.topp == 1 and not options.min_p:
            # No token is cut off, so the tokens need sorting only as far as the one that is picked.
            targets = draws * np.minimum(log_probs.total_mass(), 1)
            tokens, token_log_probs = top_mass(log_probs, targets.max())
            return tokens, token_log_probs, _first_beyond(_probabilities(token_log_probs), targets)

        if options.decoding_strategy == "topp_sampling":
            tokens, token_log_probs = top_mass(log_probs, options.topp, options.min_p)
            weights = nucleus(_probabilities(token_log_probs), options.topp)
        else:
            tokens, token_log_probs = log_probs.top_k(options.topk)
            weights = _probabilities(token_log_probs)
            if options.decoding_strategy == "topk_topp_sampling":
                weights = nucleus(weights / weights.sum(axis=1, keepdims=True), options.topp)
        if options.min_p:
            weights = np.where(weights >= options.min_p * weights[:, :1], weights, 0.0)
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


def top_mass(log_probs: LogProbs, mass: float, min_p: float = 0.0) -> tuple[Ints, Floats]:
    """As `top_k`, with k so large that each row's tokens have at least this mass, or reach below min_p."""
    k = 64
    while True:  # most steps need only a few of the tokens sorted
        tokens, token_log_probs = log_probs.top_k(k)
        probabilities = _probabilities(token_log_probs)
        is_enough = (probabilities.sum(axis=1) >= mass) | (probabilities[:, -1] < min_p * probabilities[:, 0])
        if k >= log_probs.vocab_size or is_enough.all():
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
