"""The loop that works on all the open requests together."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from knover.common.errors import UserError
from knover.common.steps import Steps
from knover.data.dialogue import RowError
from knover.decoding.draft import Draft
from knover.serving.errors import APIError, shutting_down
from knover.serving.events import GenerationRequest, api_error
from knover.serving.metrics import Metrics, Usage
from knover.serving.options import ServerOptions
from knover.tasks.generation.task import DialogGeneration

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_Result = TypeVar("_Result", covariant=True)


class Computation(Protocol[_Result]):
    """Model work that is not a generation. It is pickled for the other ranks, and every rank runs it."""

    def run(self, task: DialogGeneration) -> Steps[_Result]:
        """An APIError, a RowError or a UserError refuses the request."""


@dataclass(eq=False)
class ScheduledRequest:
    work: GenerationRequest | Computation[Any]
    usage: Usage
    send: Callable[[object], None] = lambda event: None
    is_cancelled: bool = False
    drafts: list[Draft] = field(default_factory=list)


class Scheduler:
    """Continuous batching: a new request joins the running ones between two decoding steps.

    Any thread may call `submit`, `cancel` and `status`. On several ranks, rank 0 broadcasts what to do in each step.
    """

    def __init__(self, task: DialogGeneration, partner: DialogGeneration | None, options: ServerOptions) -> None:
        self.task = task
        self.partner = partner
        self.max_batch_tokens = 128
        self.is_draining = False
        self._ranks = task.ranks
        self._options = options
        self._engines = [side.engine for side in (task, partner) if side]
        self._decoders = [engine.decoder() for engine in self._engines]
        self._waiting: deque[ScheduledRequest] = deque()
        self._active: dict[ScheduledRequest, Steps[None]] = {}
        self._queue_changed = threading.Condition()
        self.metrics = Metrics()
        self.metrics.active.set_function(lambda: self.status()["active"])
        self.metrics.waiting.set_function(lambda: self.status()["waiting"])

    def submit(self, request: ScheduledRequest) -> None:
        with self._queue_changed:
            if self.is_draining:
                raise shutting_down()
            if len(self._waiting) + len(self._active) >= self._options.max_concurrent + self._options.max_queue:
                raise APIError(429, "queue_full", "The server's queue is full (max_queue). Try again shortly.")
            self._waiting.append(request)
            self._queue_changed.notify()

    def cancel(self, request: ScheduledRequest) -> None:
        with self._queue_changed:
            request.is_cancelled = True
            if request in self._waiting:
                self._waiting.remove(request)

    def status(self) -> dict[str, int]:
        return {"active": len(self._active), "waiting": len(self._waiting)}

    def run(self, is_over: Callable[[], bool]) -> None:
        while True:
            request = self._next_request() if self._ranks.is_first else None
            work = request.work if request else None
            cancelled = [other.is_cancelled for other in self._active]
            should_stop, work, cancelled = self._ranks.broadcast((is_over(), work, cancelled))
            for other, is_cancelled in zip(list(self._active), cancelled, strict=True):
                if is_cancelled:
                    self._drop(other)
            if should_stop:
                self._end(request)
                return
            try:
                if work:  # no step yet, so that requests which arrive together start together
                    request = request or ScheduledRequest(work, Usage(self.metrics))
                    request.usage.leave_queue()
                    self._active[request] = self._steps(request)
                    self._advance(request)
                else:
                    self._step()
            except Exception as error:
                self._fail(error)

    def _next_request(self) -> ScheduledRequest | None:
        drafts = [draft for request in self._active for draft in request.drafts]
        cache_tokens = sum(draft.cache_tokens for draft in drafts)
        places = sum(max(len(request.drafts), 1) for request in self._active)
        has_room = places < self._options.max_concurrent and cache_tokens < self.task.engine.cache_budget
        with self._queue_changed:
            if not self._waiting and not self._active:
                self._queue_changed.wait(_POLL_SECONDS)
            return self._waiting.popleft() if self._waiting and has_room else None

    def _steps(self, request: ScheduledRequest) -> Steps[None]:
        work = request.work
        if not isinstance(work, GenerationRequest):
            request.send((yield from work.run(self.task)))
            return
        engine, decoder = self._engines[work.uses_partner], self._decoders[work.uses_partner]
        for choice_request in work.requests:
            request.drafts.append(engine.begin(choice_request, decoder))
        request.send(work.started(request.drafts))
        request.usage.add_prompt(len(request.drafts[0].example.record))
        unfinished = dict(enumerate(request.drafts))
        while unfinished:
            sequences = sum(len(draft.search.live) for draft in unfinished.values())
            yield 0
            request.usage.add_generated(sequences)
            for choice, draft in list(unfinished.items()):
                candidates = engine.finish(draft, not work.wants_candidates) if draft.is_done else []
                for event in work.progress(choice, draft, candidates):
                    request.send(event)
                if candidates:
                    del unfinished[choice]

    def _step(self) -> None:
        for decoder in self._decoders:
            if decoder.is_busy:
                decoder.step()
        for request in list(self._active):
            self._advance(request)

    def _advance(self, request: ScheduledRequest) -> None:
        try:
            next(self._active[request])
        except StopIteration:
            del self._active[request]
        except (APIError, RowError, UserError) as error:
            self._drop(request, api_error(error))

    def _drop(self, request: ScheduledRequest, error: APIError | None = None) -> None:
        del self._active[request]
        for draft in request.drafts:
            draft.search.cancel()
        if error:
            request.send(error)

    def _fail(self, error: Exception) -> None:
        """Answer every running request with an error, and keep serving."""
        if self._ranks.degrees.ranks > 1:  # they may no longer be in step
            raise error
        logger.error(f"Decoding failed: {error}", exc_info=None if isinstance(error, UserError) else error)
        self._decoders = [engine.decoder() for engine in self._engines]
        for request in list(self._active):
            self._drop(request, APIError(500, "server_error", "Decoding failed. The server's log says why."))

    def _end(self, taken: ScheduledRequest | None) -> None:
        with self._queue_changed:
            self.is_draining = True
            for request in filter(None, (taken, *self._waiting, *self._active)):
                request.send(shutting_down())
