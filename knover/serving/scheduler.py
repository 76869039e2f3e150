"""The loop that decodes all the open requests together."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from knover.common.errors import UserError
from knover.data.builders.base import LAST_TURN_CUT, explain_cut
from knover.data.dialogue import NoRoomError, RowError, UnusableError
from knover.decoding.draft import Draft
from knover.decoding.engine import ReplyEngine
from knover.runtime.ranks import Ranks
from knover.serving.errors import APIError
from knover.serving.events import Delta, Finished, ScheduledRequest, Started
from knover.serving.options import ServerOptions

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Scheduler:
    """Continuous batching: a new request joins the running ones between two decoding steps.

    Any thread may call `submit`, `cancel` and `status`. On several ranks, rank 0 broadcasts what to do in each step.
    """

    def __init__(self, engine: ReplyEngine, ranks: Ranks, options: ServerOptions) -> None:
        self.is_draining = False
        self._engine = engine
        self._ranks = ranks
        self._options = options
        self._decoder = engine.decoder()
        self._waiting: deque[ScheduledRequest] = deque()
        self._active: dict[ScheduledRequest, dict[int, Draft]] = {}
        self._queue_changed = threading.Condition()

    def submit(self, scheduled: ScheduledRequest) -> None:
        with self._queue_changed:
            if self.is_draining:
                raise _shutting_down()
            if len(self._waiting) + len(self._active) >= self._options.max_concurrent + self._options.max_queue:
                raise APIError(429, "queue_full", "The server's queue is full (max_queue). Try again shortly.")
            self._waiting.append(scheduled)
            self._queue_changed.notify()

    def cancel(self, scheduled: ScheduledRequest) -> None:
        with self._queue_changed:
            scheduled.is_cancelled = True
            if scheduled in self._waiting:
                self._waiting.remove(scheduled)

    def status(self) -> dict[str, int]:
        return {"active": len(self._active), "waiting": len(self._waiting)}

    def run(self, is_over: Callable[[], bool]) -> None:
        while True:
            scheduled = self._next_request() if self._ranks.is_first else None
            generation = scheduled.generation if scheduled else None
            cancelled = [other.is_cancelled for other in self._active]
            should_stop, generation, cancelled = self._ranks.broadcast((is_over(), generation, cancelled))
            for other, is_cancelled in zip(list(self._active), cancelled, strict=True):
                if is_cancelled:
                    self._drop(other)
            if should_stop:
                self._end(scheduled)
                return
            try:
                if generation:  # no step yet, so that requests which arrive together start together
                    self._begin(scheduled or ScheduledRequest(generation))
                elif self._decoder.is_busy:
                    self._step()
            except Exception as error:
                self._fail(error)

    def _next_request(self) -> ScheduledRequest | None:
        drafts = [draft for own in self._active.values() for draft in own.values()]
        cache_tokens = sum(draft.cache_tokens for draft in drafts)
        has_room = len(drafts) < self._options.max_concurrent and cache_tokens < self._engine.cache_budget
        with self._queue_changed:
            if not self._waiting and not self._decoder.is_busy:
                self._queue_changed.wait(_POLL_SECONDS)
            return self._waiting.popleft() if self._waiting and has_room else None

    def _begin(self, scheduled: ScheduledRequest) -> None:
        drafts = self._active[scheduled] = {}
        try:
            for choice, request in enumerate(scheduled.generation.requests):
                drafts[choice] = draft = self._engine.begin(request, self._decoder)
                if scheduled.generation.needs_whole_turn and LAST_TURN_CUT in draft.cuts:
                    message = "The last message does not fit the model's context (max_src_len). Shorten it."
                    self._drop(scheduled, APIError(400, "context_length_exceeded", message, "messages"))
                    return
        except RowError as error:
            code = "context_length_exceeded" if isinstance(error, NoRoomError) else "invalid_value"
            param = "messages" if isinstance(error, UnusableError) else None
            self._drop(scheduled, APIError(400, code, f"The model cannot take this input: {error}", param))
            return
        scheduled.send(Started(len(drafts[0].example.record), list(map(explain_cut, drafts[0].cuts))))

    def _step(self) -> None:
        self._decoder.step()
        for scheduled, drafts in list(self._active.items()):
            try:
                for choice, draft in list(drafts.items()):
                    found = (
                        self._engine.finish(draft, not scheduled.generation.wants_candidates) if draft.is_done else []
                    )
                    if scheduled.generation.streams and (text := draft.fresh_text(found[0] if found else None)):
                        scheduled.send(Delta(choice, text))
                    if found:
                        del drafts[choice]
                        scheduled.send(Finished(choice, found))
            except UserError as error:  # the reranker cannot take this one
                self._drop(scheduled, APIError(400, "invalid_value", str(error)))
            if not drafts:
                del self._active[scheduled]

    def _drop(self, scheduled: ScheduledRequest, error: APIError | None = None) -> None:
        for draft in self._active.pop(scheduled).values():
            draft.search.cancel()
        if error:
            scheduled.send(error)

    def _fail(self, error: Exception) -> None:
        """Answer every running request with an error, and keep serving."""
        if self._ranks.degrees.ranks > 1:  # they may no longer be in step
            raise error
        logger.error(f"Decoding failed: {error}", exc_info=None if isinstance(error, UserError) else error)
        self._decoder = self._engine.decoder()
        for scheduled in list(self._active):
            self._drop(scheduled, APIError(500, "server_error", "Decoding failed. The server's log says why."))

    def _end(self, taken: ScheduledRequest | None) -> None:
        with self._queue_changed:
            self.is_draining = True
            for scheduled in filter(None, (taken, *self._waiting, *self._active)):
                scheduled.send(_shutting_down())


def _shutting_down() -> APIError:
    return APIError(503, "shutting_down", "The server is shutting down.")
