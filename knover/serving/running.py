"""A request that the scheduler has taken from the queue, as pieces of work."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from knover.common.steps import BackgroundCall, Steps
from knover.decoding.draft import Draft
from knover.decoding.engine import ReplyEngine
from knover.decoding.prompts import Encoded, Prompt, PromptEncoder
from knover.serving.batches import Batches, Reply
from knover.serving.events import GenerationRequest
from knover.serving.fair_share import Share
from knover.serving.metrics import Usage
from knover.tasks.generation.task import DialogGeneration

_Result = TypeVar("_Result", covariant=True)


class Computation(Protocol[_Result]):
    """Model work that is not a generation. It is pickled for the other ranks, and every rank runs it."""

    def run(self, task: DialogGeneration) -> Steps[_Result]:
        """An APIError, a RowError or a UserError refuses the request."""


@dataclass(eq=False)
class ScheduledRequest:
    """What the HTTP thread and the decoding thread both hold."""

    work: GenerationRequest | Computation[Any]
    usage: Usage
    send: Callable[[object], None] = lambda event: None
    is_cancelled: bool = False


class ServedModel(NamedTuple):
    engine: ReplyEngine
    encoder: PromptEncoder
    batches: Batches


class RunningRequest:
    """Its work is one or more coroutines, which take the request's turns in rotation."""

    def __init__(self, scheduled: ScheduledRequest, share: Share) -> None:
        self.scheduled = scheduled
        self.share = share
        self.replies: list[Reply] = []
        """Those under way."""
        self.background: BackgroundCall | None = None
        """The call that it is waiting for."""
        self._coroutines: deque[Steps[None]] = deque()

    @property
    def can_run(self) -> bool:
        return bool(self._coroutines) and not self.background

    @property
    def is_done(self) -> bool:
        return not self._coroutines

    @property
    def cache_tokens(self) -> int:
        return sum(reply.cache_tokens for reply in self.replies)

    def advance(self) -> None:
        """Do one piece of work."""
        coroutine = self._coroutines.popleft()
        try:
            work = next(coroutine)
        except StopIteration:
            return
        if isinstance(work, BackgroundCall):
            self.background = work
            self._coroutines.appendleft(coroutine)
        else:
            self.share.charge(work)
            self._coroutines.append(coroutine)

    def close(self) -> None:
        """Give up whatever is left."""
        if self.background and self.background.future:
            self.background.future.cancel()
        for reply in self.replies:
            reply.draft.search.cancel()
        while self._coroutines:
            self._coroutines.pop().close()


class RunningComputation(RunningRequest):
    def __init__(self, scheduled: ScheduledRequest, share: Share, steps: Steps[Any]) -> None:
        super().__init__(scheduled, share)
        self._coroutines.append(self._compute(steps))

    def _compute(self, steps: Steps[Any]) -> Steps[None]:
        self.scheduled.usage.leave_queue()
        self.scheduled.send((yield from steps))


class RunningGeneration(RunningRequest):
    """All its choices are tokenized first. Then the scheduler starts them one by one, as there is room."""

    def __init__(self, scheduled: ScheduledRequest, share: Share, work: GenerationRequest, model: ServedModel) -> None:
        super().__init__(scheduled, share)
        self.has_started = False
        self._work = work
        self._model = model
        self._unstarted: deque[tuple[int, Draft]] = deque()
        self._is_prefilling = False
        self._last_prefill: tuple[list[Prompt], list[Encoded]] | None = None
        self._coroutines.append(self._prepare())

    @property
    def is_done(self) -> bool:
        return super().is_done and not self._unstarted

    @property
    def next_draft(self) -> Draft | None:
        """The choice that is waiting for room. It waits for the prefill of the one before it, which it may share."""
        return self._unstarted[0][1] if self._unstarted and not self._is_prefilling else None

    def start_next(self) -> None:
        choice, draft = self._unstarted.popleft()
        reply = Reply(draft, self.share, lambda reply, count: self._after_step(choice, reply, count))
        self.replies.append(reply)
        self.has_started = self._is_prefilling = True
        self.scheduled.usage.leave_queue()
        self._coroutines.appendleft(self._generate(choice, reply))

    def close(self) -> None:
        super().close()
        self._last_prefill = None

    def _prepare(self) -> Steps[None]:
        drafts = yield from self._model.engine.prepare_in_steps(self._work.requests)
        started = self._work.started(drafts)
        self.scheduled.usage.add_prompt(started.prompt_tokens)
        self.scheduled.send(started)
        self._unstarted.extend(enumerate(drafts))

    def _generate(self, choice: int, reply: Reply) -> Steps[None]:
        engine, encoder, batches = self._model
        encoded, work = yield from self._prefill(reply.draft)
        batch = batches.join(reply, encoded)  # in the same turn, so that the batch's next step has it
        del encoded  # the batch copies it
        self._is_prefilling = False
        yield work
        while not reply.draft.is_done:
            yield batch.advance(self.share)
        del batch  # and with it the cache
        if reply.error:
            encoder.forget()  # its keys and values may not be finite
            raise DecodingError from reply.error
        candidates = yield from engine.finish_in_steps(
            reply.draft, not self._work.wants_candidates, encoder.step_tokens
        )
        self.replies.remove(reply)
        for event in self._work.progress(choice, reply.draft, candidates):
            self.scheduled.send(event)

    def _prefill(self, draft: Draft) -> Steps[tuple[list[Encoded], float]]:
        """Also returns the work of its last piece, which it has not yielded."""
        prompts = self._model.engine.prompts_of(draft)
        if self._last_prefill and self._last_prefill[0] == prompts:
            encoded, work = self._last_prefill[1], 0.0
        else:
            self._last_prefill = None
            encoded = yield from self._model.encoder.encode_in_steps(prompts)
            work = encoded[-1].last_work
            self.scheduled.usage.add_cached(encoded[0].cached_tokens)
        self._last_prefill = (prompts, encoded) if self._unstarted else None
        return encoded, work

    def _after_step(self, choice: int, reply: Reply, new_tokens: int) -> None:
        self.scheduled.usage.add_generated(new_tokens)
        if not reply.draft.is_done:
            for event in self._work.progress(choice, reply.draft, []):
                self.scheduled.send(event)


class DecodingError(Exception):
    """A decoding step has failed. The cause says why."""
