"""The loop that works on all the open requests, one bounded piece at a time."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from knover.common.errors import UserError
from knover.data.dialogue import RowError
from knover.decoding.draft import Draft
from knover.serving.batches import Batches
from knover.serving.errors import APIError, shutting_down
from knover.serving.events import GenerationRequest, api_error
from knover.serving.fair_share import FairQueue, Share
from knover.serving.metrics import Metrics, Usage
from knover.serving.options import ServerOptions
from knover.serving.running import (
    Computation,
    DecodingError,
    RunningComputation,
    RunningGeneration,
    RunningRequest,
    ScheduledRequest,
    ServedModel,
)
from knover.tasks.generation.task import DialogGeneration

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 128, 2048


class _News(NamedTuple):
    """What only rank 0 can know. Everything else follows from it, in the same way on every rank."""

    should_stop: bool
    arrived: GenerationRequest | Computation[Any] | None
    cancelled: list[int]
    resumed: list[int]
    """The running requests whose background call has ended."""


class Scheduler:
    """Any thread may call `submit`, `cancel` and `status`."""

    def __init__(self, task: DialogGeneration, partner: DialogGeneration | None, options: ServerOptions) -> None:
        self.task = task
        self.partner = partner
        default_tokens = _GPU_BATCH_TOKENS if task.backend.is_on_gpu else _CPU_BATCH_TOKENS
        self.max_batch_tokens = options.max_batch_tokens or default_tokens
        self.is_draining = False
        self.metrics = Metrics()
        self.metrics.active.set_function(lambda: self.status()["active"])
        self.metrics.waiting.set_function(lambda: self.status()["waiting"])
        self._ranks = task.ranks
        self._options = options
        self._models = [self._served(side) for side in (task, partner) if side]
        self._cache_budget = min(model.engine.cache_budget for model in self._models)
        self._turns = FairQueue()
        self._queue: deque[ScheduledRequest] = deque()
        self._running: list[RunningRequest] = []
        """In the order of their arrival."""
        self._is_idle = True
        self._changed = threading.Condition()
        self._background = ThreadPoolExecutor(1, "tokenizer")

    def submit(self, request: ScheduledRequest) -> None:
        with self._changed:
            if self.is_draining:
                raise shutting_down()
            if len(self._queue) + len(self._running) >= self._options.max_concurrent + self._options.max_queue:
                raise APIError(429, "queue_full", "The server's queue is full (max_queue). Try again shortly.")
            self._queue.append(request)
            self._changed.notify()

    def cancel(self, request: ScheduledRequest) -> None:
        with self._changed:
            request.is_cancelled = True
            if request in self._queue:
                self._queue.remove(request)

    def status(self) -> dict[str, int]:
        with self._changed:
            without_room = sum(map(_waits_for_first_reply, self._running))
            return {"active": len(self._running) - without_room, "waiting": len(self._queue) + without_room}

    def run(self, is_over: Callable[[], bool]) -> None:
        while self.step(is_over):
            pass

    def step(self, is_over: Callable[[], bool] = lambda: False) -> bool:
        """Take in what has happened, and do one piece of work. Returns false once it has stopped."""
        arrived = self._wait_for_work() if self._ranks.is_first else None
        news = self._ranks.broadcast(self._news(arrived, is_over()))
        for index in news.resumed:
            self._running[index].background = None
        for request in [self._running[index] for index in news.cancelled]:
            self._remove(request)
        if news.arrived is not None:
            self._admit(arrived or ScheduledRequest(news.arrived, Usage(self.metrics)))
        if news.should_stop:
            self._stop()
            return False
        self._start_replies()
        ready = [request for request in self._running if request.can_run]
        self._is_idle = not ready
        if ready:
            self._advance(ready[self._turns.choose([request.share for request in ready])])
        for model in self._models:
            model.batches.free_finished()
        return True

    def _served(self, task: DialogGeneration) -> ServedModel:
        engine, options = task.engine, self._options
        encoder = engine.new_encoder(options.block_size, options.blocks_for(engine.cache_budget), self.max_batch_tokens)
        return ServedModel(engine, encoder, Batches(encoder))

    def _wait_for_work(self) -> ScheduledRequest | None:
        """Returns the first request of the queue, if it has a place."""

        def can_admit() -> bool:
            return bool(self._queue) and self._places_taken() < self._options.max_concurrent

        with self._changed:
            if self._is_idle:
                self._changed.wait_for(lambda: can_admit() or any(map(_can_resume, self._running)), _POLL_SECONDS)
            return self._queue.popleft() if can_admit() else None

    def _news(self, arrived: ScheduledRequest | None, should_stop: bool) -> _News:
        cancelled = [index for index, request in enumerate(self._running) if request.scheduled.is_cancelled]
        resumed = [index for index, request in enumerate(self._running) if _can_resume(request)]
        return _News(should_stop, arrived.work if arrived else None, cancelled, resumed)

    def _admit(self, scheduled: ScheduledRequest) -> None:
        work, share = scheduled.work, Share()
        if isinstance(work, GenerationRequest):
            self._running.append(RunningGeneration(scheduled, share, work, self._models[work.uses_partner]))
        else:
            self._running.append(RunningComputation(scheduled, share, work.run(self.task)))

    def _places_taken(self) -> int:
        return sum(max(len(request.replies), 1) for request in self._running)

    def _start_replies(self) -> None:
        """A request may pass one that has no room yet, unless that is the oldest. So each gets its room in the end."""
        for request in self._running:
            if isinstance(request, RunningGeneration) and (draft := request.next_draft):
                if self._has_room(request, draft):
                    request.start_next()
                elif request is self._running[0] and not request.replies:
                    return

    def _has_room(self, request: RunningRequest, draft: Draft) -> bool:
        """However large a request is, it leaves room for others."""
        own = request.cache_tokens + draft.cache_tokens
        if request.replies:  # a further choice
            most = self._options.max_concurrent
            if self._places_taken() >= most or 2 * len(request.replies) >= most or 2 * own > self._cache_budget:
                return False
        sizes = [own, *(other.cache_tokens for other in self._running if other is not request)]
        return sum(sizes) - max(sizes) <= self._cache_budget  # the largest may be more than the budget by itself

    def _advance(self, request: RunningRequest) -> None:
        try:
            request.advance()
        except Exception as error:
            self._remove(request)
            request.scheduled.send(self._explain(error))
            return
        if request.is_done:
            self._remove(request)
        elif call := request.background:
            call.future = self._background.submit(call.function)
            call.future.add_done_callback(lambda future: self._wake())

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def _remove(self, request: RunningRequest) -> None:
        request.close()
        with self._changed:
            self._running.remove(request)

    def _explain(self, error: Exception) -> APIError:
        """What the client is told. A failure ends its own request, or those of its batch, and the others go on."""
        cause = error.__cause__ if isinstance(error, DecodingError) else error
        is_the_models = isinstance(error, DecodingError) and isinstance(cause, UserError)  # such as logits of NaN
        if isinstance(cause, APIError | RowError | UserError) and not is_the_models:
            return api_error(cause)
        if self._ranks.degrees.ranks > 1 and not is_the_models:  # they may no longer be in step
            raise error
        logger.error(f"Decoding failed: {cause}", exc_info=None if is_the_models else cause)
        return APIError(500, "server_error", "Decoding failed. The server's log says why.")

    def _stop(self) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)
        with self._changed:
            self.is_draining = True
            for scheduled in (*self._queue, *(request.scheduled for request in self._running)):
                scheduled.send(shutting_down())


def _can_resume(request: RunningRequest) -> bool:
    return bool(request.background and request.background.future and request.background.future.done())


def _waits_for_first_reply(request: RunningRequest) -> bool:
    return isinstance(request, RunningGeneration) and not request.has_started
