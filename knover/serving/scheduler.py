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
from knover.serving.options import ServerOptions
from knover.serving.orders import Finished, Order, Piece, Refusal, Started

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
        self._waiting: deque[Order] = deque()
        self._active: dict[Order, dict[int, Draft]] = {}
        self._queue_changed = threading.Condition()

    def submit(self, order: Order) -> None:
        with self._queue_changed:
            if self.is_draining:
                raise _shutting_down()
            if len(self._waiting) + len(self._active) >= self._options.max_concurrent + self._options.max_queue:
                raise Refusal(429, "queue_full", "The server's queue is full (max_queue). Try again shortly.")
            self._waiting.append(order)
            self._queue_changed.notify()

    def cancel(self, order: Order) -> None:
        with self._queue_changed:
            order.is_cancelled = True
            if order in self._waiting:
                self._waiting.remove(order)

    def status(self) -> dict[str, int]:
        return {"active": len(self._active), "waiting": len(self._waiting)}

    def run(self, is_over: Callable[[], bool]) -> None:
        while True:
            order = self._next_order() if self._ranks.is_first else None
            work = order.work if order else None
            cancelled = [other.is_cancelled for other in self._active]
            should_stop, work, cancelled = self._ranks.broadcast((is_over(), work, cancelled))
            for other, is_cancelled in zip(list(self._active), cancelled, strict=True):
                if is_cancelled:
                    self._drop(other)
            if should_stop:
                self._end(order)
                return
            try:
                if work:  # no step yet, so that requests which arrive together start together
                    self._begin(order or Order(work))
                elif self._decoder.is_busy:
                    self._step()
            except Exception as error:
                self._fail(error)

    def _next_order(self) -> Order | None:
        drafts = [draft for own in self._active.values() for draft in own.values()]
        cache_tokens = sum(draft.cache_tokens for draft in drafts)
        has_room = len(drafts) < self._options.max_concurrent and cache_tokens < self._engine.cache_budget
        with self._queue_changed:
            if not self._waiting and not self._decoder.is_busy:
                self._queue_changed.wait(_POLL_SECONDS)
            return self._waiting.popleft() if self._waiting and has_room else None

    def _begin(self, order: Order) -> None:
        drafts = self._active[order] = {}
        try:
            for choice, request in enumerate(order.work.requests):
                drafts[choice] = draft = self._engine.begin(request, self._decoder)
                if order.work.needs_whole_turn and LAST_TURN_CUT in draft.cuts:
                    message = "The last message does not fit the model's context (max_src_len). Shorten it."
                    self._drop(order, Refusal(400, "context_length_exceeded", message, "messages"))
                    return
        except RowError as error:
            code = "context_length_exceeded" if isinstance(error, NoRoomError) else "invalid_value"
            param = "messages" if isinstance(error, UnusableError) else None
            self._drop(order, Refusal(400, code, f"The model cannot take this input: {error}", param))
            return
        order.send(Started(len(drafts[0].example.record), list(map(explain_cut, drafts[0].cuts))))

    def _step(self) -> None:
        self._decoder.step()
        for order, drafts in list(self._active.items()):
            try:
                for choice, draft in list(drafts.items()):
                    found = self._engine.finish(draft, not order.work.wants_candidates) if draft.is_done else []
                    if order.work.streams and (text := draft.fresh_text(found[0] if found else None)):
                        order.send(Piece(choice, text))
                    if found:
                        del drafts[choice]
                        order.send(Finished(choice, found))
            except UserError as error:  # the reranker cannot take this one
                self._drop(order, Refusal(400, "invalid_value", str(error)))
            if not drafts:
                del self._active[order]

    def _drop(self, order: Order, refusal: Refusal | None = None) -> None:
        for draft in self._active.pop(order).values():
            draft.search.cancel()
        if refusal:
            order.send(refusal)

    def _fail(self, error: Exception) -> None:
        """Answer every running request with an error, and keep serving."""
        if self._ranks.degrees.ranks > 1:  # they may no longer be in step
            raise error
        logger.error(f"Decoding failed: {error}", exc_info=None if isinstance(error, UserError) else error)
        self._decoder = self._engine.decoder()
        for order in list(self._active):
            self._drop(order, Refusal(500, "server_error", "Decoding failed. The server's log says why."))

    def _end(self, taken: Order | None) -> None:
        with self._queue_changed:
            self.is_draining = True
            for order in filter(None, (taken, *self._waiting, *self._active)):
                order.send(_shutting_down())


def _shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "The server is shutting down.")
