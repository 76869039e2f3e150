"""The HTTP thread's end of a request: it submits the request, and waits for the scheduler's events."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Request

from knover.serving.errors import APIError, client_disconnected
from knover.serving.events import Delta, Event, Finished, GenerationRequest, ScheduledRequest, Started
from knover.serving.scheduler import Scheduler


class EventStream:
    """Submits one request to the scheduler, and yields its events. A client that disconnects cancels the request."""

    def __init__(self, scheduler: Scheduler, request: Request, generation: GenerationRequest) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        loop, put = asyncio.get_running_loop(), self._events.put_nowait
        self._scheduled = ScheduledRequest(
            generation, lambda event: loop.is_closed() or loop.call_soon_threadsafe(put, event)
        )
        self._scheduler = scheduler
        scheduler.submit(self._scheduled)
        self._watcher = asyncio.create_task(self._watch(request))

    async def started(self) -> Started:
        event = await self._next()
        assert isinstance(event, Started)
        return event

    async def rest(self) -> AsyncIterator[Delta | Finished]:
        unfinished = len(self._scheduled.generation.requests)
        try:
            while unfinished:
                event = await self._next()
                assert not isinstance(event, Started)
                unfinished -= isinstance(event, Finished)
                yield event
        finally:
            self._close()

    async def _next(self) -> Started | Delta | Finished:
        event = await self._events.get()
        if isinstance(event, APIError):
            self._close()
            raise event
        return event

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(self._scheduled)
        self._events.put_nowait(client_disconnected())

    def _close(self) -> None:
        self._watcher.cancel()
        self._scheduler.cancel(self._scheduled)
