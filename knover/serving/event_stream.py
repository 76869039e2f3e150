"""The HTTP thread's end of a request: it submits the request, and waits for the scheduler's events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi import Request

from knover.serving.errors import APIError, client_disconnected
from knover.serving.events import Delta, Finished, GenerationRequest, Started
from knover.serving.metrics import Usage
from knover.serving.request_log import note_error, note_usage
from knover.serving.running import Computation, ScheduledRequest
from knover.serving.scheduler import Scheduler

T = TypeVar("T")


class EventStream:
    """Submits a generation, and yields its events. A client that disconnects cancels it."""

    def __init__(self, scheduler: Scheduler, request: Request, generation: GenerationRequest) -> None:
        self._num_choices = len(generation.requests)
        self._submission = _Submission(scheduler, request, generation)

    async def started(self) -> Started:
        started: Started = await self._submission.receive()
        return started

    async def rest(self) -> AsyncIterator[Delta | Finished]:
        unfinished = self._num_choices
        try:
            while unfinished:
                event = await self._submission.receive()
                unfinished -= isinstance(event, Finished)
                yield event
        finally:
            self._submission.close()


async def compute(
    scheduler: Scheduler, request: Request, computation: Computation[T], tokens_of: Callable[[T], int] | None = None
) -> T:
    """Run model work that is not a generation, in turn with the other requests.

    `tokens_of` gives the prompt tokens of its result, for the log and the metrics.
    """
    submission = _Submission(scheduler, request, computation)
    try:
        result: T = await submission.receive()
        if tokens_of:
            submission.usage.add_prompt(tokens_of(result))
        return result
    finally:
        submission.close()


class _Submission:
    def __init__(self, scheduler: Scheduler, request: Request, work: GenerationRequest | Computation[Any]) -> None:
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self.usage = Usage(scheduler.metrics)
        self._scheduled = ScheduledRequest(work, self.usage, self._send)
        self._state = request.scope["state"]
        note_usage(self._state, self.usage)
        scheduler.submit(self._scheduled)
        self._watcher = asyncio.create_task(self._watch(request))

    async def receive(self) -> Any:
        event = await self._events.get()
        if isinstance(event, APIError):
            note_error(self._state, event)
            self.close()
            raise event
        return event

    def close(self) -> None:
        self._watcher.cancel()
        self._scheduler.cancel(self._scheduled)

    def _send(self, event: object) -> None:
        """Called on the decoding thread."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(self._scheduled)
        self._events.put_nowait(client_disconnected())
