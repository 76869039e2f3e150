"""Replies that are decoded together. A step for many costs little more than a step for one, up to a point."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from knover.common.steps import Steps
from knover.decoding.cache_budget import replies_per_prompt
from knover.decoding.decoder import Decoder
from knover.decoding.draft import Draft
from knover.decoding.pass_cost import StepShape, cost_of_controls
from knover.decoding.prompts import Encoded, PromptEncoder
from knover.serving.fair_share import Share

_MOST_SLOWDOWN = 2.5
"""A reply shares its steps only as long as they cost at most so many times what they would alone."""


@dataclass(eq=False)
class Reply:
    """One choice of a request, from its admission to its last event."""

    draft: Draft
    share: Share
    """Its request's."""
    on_step: Callable[["Reply", int], None]
    """Called after each decoding step, with the number of new tokens."""
    num_prompts: int = 1
    num_slots: int = 1
    generated_tokens: int = 0
    error: Exception | None = None
    """Why its decoding failed."""

    @property
    def cache_tokens(self) -> int:
        """What it is expected to need, or what it has come to need."""
        return max(self.draft.cache_tokens, self.num_slots * len(self.draft.example.record) + self.generated_tokens)

    @property
    def shape(self) -> StepShape:
        search = self.draft.search
        wanted = self.num_prompts * replies_per_prompt(self.draft.request.decoding)
        sequences = max(len(search.live), wanted - len(search.done))  # beams begin as one
        width = len(self.draft.example.record) + self.generated_tokens // self.num_slots
        has_grammar = any(hypothesis.guide for hypothesis in search.live)
        controls = cost_of_controls(sequences, has_grammar, self.draft.request.decoding.logprobs)
        return StepShape(sequences, self.num_slots, math.ceil(sequences / self.num_slots), width, controls)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.draft.search.cancel()


class Batch:
    """It advances in the turn of any request that has a reply in it."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._cost = encoder.cost
        self._step_tokens = encoder.step_tokens
        self._decoder = Decoder(encoder)
        self._replies: list[Reply] = []
        self._steps = self._decode()
        self._has_failed = False
        self._choices = 0
        """The tokens that were chosen in the current piece."""
        self._controls = 0.0
        """What their grammars and log-probabilities cost."""

    @property
    def unfinished(self) -> list[Reply]:
        return [reply for reply in self._replies if not reply.draft.is_done]

    def suits(self, reply: Reply) -> bool:
        """Whether it saves work to add this reply, and nobody's steps become too slow."""
        shapes = [other.shape for other in self.unfinished]
        if self._has_failed or not shapes:  # a failure may have left NaNs in the cache
            return False
        joined = StepShape.together([*shapes, reply.shape])
        apart = self._cost.of_step(StepShape.together(shapes)) + self._cost.of_step(reply.shape)
        cheapest = min(map(self._cost.of_step, [*shapes, reply.shape]))
        is_bounded = self._cost.passes_for(self._step_tokens, joined) == 1
        return is_bounded and self._cost.of_step(joined) <= min(apart, _MOST_SLOWDOWN * cheapest)

    def add(self, reply: Reply, prompts: Sequence[Encoded]) -> None:
        self._decoder.add(reply.draft.search, prompts)
        self._replies = [*self.unfinished, reply]

    def advance(self, driver: Share) -> float:
        """Do one piece of work in the driver's turn: a step, a part of a large step, or a copy within the cache.

        Returns what it would have cost the driver alone. The other requests are charged here, for at most half of that,
        so that they still get turns for their other work.
        """
        shapes: dict[Share, list[StepShape]] = {}
        for reply in self.unfinished:
            shapes.setdefault(reply.share, []).append(reply.shape)
        self._choices, self._controls = 0, 0.0
        try:
            work = next(self._steps)
        except Exception as error:
            for reply in self.unfinished:
                reply.fail(error)
            return 0
        assert isinstance(work, float | int)
        work = max(work, self._cost.of_choosing(self._choices)) + self._controls
        if len(shapes) == 1:
            return work
        alone = {share: self._cost.of_step(StepShape.together(own)) for share, own in shapes.items()}
        work = min(work, alone.pop(driver))
        for share, own_cost in alone.items():
            if share.clock < driver.clock + work:  # one that is further ahead is still paying for its prompt
                share.charge(min(own_cost, work) / 2)
        return work

    def close(self) -> None:
        """Free the cache now. The generator refers to this batch, so otherwise the garbage collector would have to."""
        self._steps.close()

    def _decode(self) -> Steps[None]:
        while True:
            searches = yield from self._decoder.logits_in_steps()
            replies = {reply.draft.search: reply for reply in self._replies}
            for search, logits in searches:
                reply = replies[search]
                controls_per_token = reply.shape.controls / max(len(search.live), 1)
                try:
                    count = search.step(logits)
                    self._choices += count
                    self._controls += controls_per_token * count
                    reply.generated_tokens += count
                    reply.on_step(reply, count)  # before the next pass, which the client need not wait for
                except Exception as error:
                    reply.fail(error)
                    self._has_failed = True
            yield from self._decoder.advance_in_steps()


class Batches:
    """The batches of one model."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._batches: list[Batch] = []

    def join(self, reply: Reply, prompts: Sequence[Encoded]) -> Batch:
        """Add the reply to the oldest batch that suits it, or to a new one."""
        reply.num_prompts = sum(len(encoded.prompts) for encoded in prompts)
        reply.num_slots = sum(encoded.cache.num_slots for encoded in prompts)
        batch = next((batch for batch in self._batches if batch.suits(reply)), None)
        if batch is None:
            batch = Batch(self._encoder)
            self._batches.append(batch)
        batch.add(reply, prompts)
        return batch

    def free_finished(self) -> None:
        for batch in self._batches:
            if not batch.unfinished:
                batch.close()
        self._batches = [batch for batch in self._batches if batch.unfinished]
