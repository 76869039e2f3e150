"""The HTTP side of one request: reading its body, and waiting for the scheduler's events."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from knover.serving.orders import Event, Finished, Order, Piece, Refusal, Started, Work
from knover.serving.scheduler import Scheduler

Body = TypeVar("Body", bound=BaseModel)

_CLIENT_LEFT = 499


async def read_body(request: Request, kind: type[Body], most_bytes: int) -> Body:
    too_large = Refusal(413, "request_too_large", f"The body is larger than {most_bytes:,} bytes (max_request_bytes).")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > most_bytes:
                raise too_large
        return kind.model_validate(json.loads(content))
    except ClientDisconnect:
        raise _client_left() from None
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        message = f"{param}: {first['msg']}." if param else "The body must be a JSON object."
        raise Refusal(400, "invalid_value", message, param) from None
    except (ValueError, RecursionError):
        raise Refusal(400, "invalid_json", "The body is not valid JSON.") from None


def check_limit(param: str, value: int, option: str, limit: int) -> None:
    if value > limit:
        raise Refusal(400, "limit_exceeded", f"{param}: {value:,} is more than {limit:,} ({option}).", param)


class Exchange:
    """Submits one request to the scheduler, and yields its events. A client that disconnects cancels the request."""

    def __init__(self, scheduler: Scheduler, request: Request, work: Work) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        loop, put = asyncio.get_running_loop(), self._events.put_nowait
        self._order = Order(work, lambda event: loop.is_closed() or loop.call_soon_threadsafe(put, event))
        self._scheduler = scheduler
        scheduler.submit(self._order)
        self._watcher = asyncio.create_task(self._watch(request))

    async def started(self) -> Started:
        event = await self._next()
        assert isinstance(event, Started)
        return event

    async def rest(self) -> AsyncIterator[Piece | Finished]:
        unfinished = len(self._order.work.requests)
        try:
            while unfinished:
                event = await self._next()
                assert not isinstance(event, Started)
                unfinished -= isinstance(event, Finished)
                yield event
        finally:
            self._close()

    async def _next(self) -> Started | Piece | Finished:
        event = await self._events.get()
        if isinstance(event, Refusal):
            self._close()
            raise event
        return event

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(self._order)
        self._events.put_nowait(_client_left())

    def _close(self) -> None:
        self._watcher.cancel()
        self._scheduler.cancel(self._order)


def _client_left() -> Refusal:
    return Refusal(_CLIENT_LEFT, "client_left", "The client has left.")
