"""Limits and time-outs for connections.

uvicorn has no time-out for a request that arrives slowly or never, and its own limit keeps idle connections open and
refuses everyone else. So its protocol is extended here.
"""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import h11
import uvicorn
from starlette.responses import Response
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from knover.serving.errors import APIError, shutting_down
from knover.serving.metrics import Metrics
from knover.serving.options import ServerOptions
from knover.serving.request_log import note_error

logger = logging.getLogger(__name__)

BACKLOG = 2048
_ACCEPTED_AT_ONCE = 16
_SPARE_DESCRIPTORS = 192
"""For the model's files, the other ranks, and connections that are accepted but not yet counted."""
_SECONDS_BETWEEN_WARNINGS = 60

ErrorResponse = Callable[[str, APIError], Response]
"""From a request's path and an error to the response."""


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, options: ServerOptions, metrics: Metrics, error_response: ErrorResponse) -> None:
        protocol: Any = partial(_Connection, _Limits(options, metrics, error_response))
        # asyncio accepts `backlog` connections in one go, before any of them can be counted or closed.
        config = uvicorn.Config(
            app,
            http=protocol,
            backlog=_ACCEPTED_AT_ONCE,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
        )
        super().__init__(config)
        metrics.connections.set_function(lambda: len(self.server_state.connections))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # the kernel's queue takes no descriptors, so it can be long


class _Limits:
    """What all the connections share."""

    def __init__(self, options: ServerOptions, metrics: Metrics, error_response: ErrorResponse) -> None:
        self.timeout = options.client_timeout_seconds
        self.error_response = error_response
        self.metrics = metrics
        self.timers: dict[_Connection, asyncio.TimerHandle] = {}
        """The connections that wait for their client, the longest wait first."""
        self._max_connections = _connections_that_fit(options.max_connections)
        self._open: set[_Connection] = set()
        self._next_warning = 0.0

    def add(self, connection: "_Connection") -> None:
        """At the limit, the connection that has been idle longest goes: this one, if all the others are busy."""
        self._open.add(connection)
        if len(self._open) <= self._max_connections:
            return
        message = f"The server has {self._max_connections:,} connections open (max_connections)."
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            logger.warning(f"{message} For each new one, it closes the one that has been idle longest.")
        next(iter(self.timers)).drop(APIError(503, "too_many_connections", f"{message} Try again shortly."))

    def remove(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self.stop_timer(connection)

    def stop_timer(self, connection: "_Connection") -> None:
        if timer := self.timers.pop(connection, None):
            timer.cancel()


class _Connection(H11Protocol):
    """A timer runs whenever it is the client's turn: to send a request, or to read what the server has written."""

    def __init__(self, limits: _Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_timer()
        self._limits.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._limits.remove(self)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._limits.stop_timer(self)
        self._update_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._update_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._update_timer()

    def shutdown(self) -> None:
        if self._is_answering and self.conn.their_state is h11.SEND_BODY:  # it would be refused once it had arrived
            self.drop(shutting_down())
        else:
            super().shutdown()

    def drop(self, error: APIError) -> None:
        """Close the connection at once, and say why unless a response has begun."""
        self._limits.remove(self)
        self._limits.metrics.dropped_connections.labels(error.code).inc()
        if self._is_answering:
            note_error(self.scope["state"], error)
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not self.transport.is_closing():
            response = self._limits.error_response(self.scope["path"] if self._is_answering else "", error)
            self.transport.write(_closing_message(response))
        self.transport.abort()  # `close` would wait for a client that does not read

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _update_timer(self) -> None:
        is_servers_turn = self._is_answering and self.conn.their_state is not h11.SEND_BODY
        if is_servers_turn and not self.flow.write_paused:
            self._limits.stop_timer(self)
        elif self not in self._limits.timers and self in self.connections:
            self._limits.timers[self] = self.loop.call_later(self._limits.timeout, self._time_out)

    def _time_out(self) -> None:
        message = f"The client kept the server waiting for {self._limits.timeout:g} seconds (client_timeout_seconds)."
        self.drop(APIError(408, "client_timeout", message))


def _closing_message(response: Response) -> bytes:
    """The response as it goes on the wire. It may precede any request, which uvicorn has no way to do."""
    response.headers["Connection"] = "close"
    lines = [f"HTTP/1.1 {response.status_code} {HTTPStatus(response.status_code).phrase}".encode()]
    lines += [name + b": " + value for name, value in response.raw_headers]
    return b"\r\n".join([*lines, b"", bytes(response.body)])


def _connections_that_fit(wanted: int) -> int:
    """Raise the process's limit on open files to suit `wanted` connections, as far as that is allowed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return wanted
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    if allowed == needed:
        return wanted
    fitting = max(allowed - _SPARE_DESCRIPTORS, 1)
    logger.warning(
        f"This process may open only {hard:,} files, so max_connections is {fitting:,}, not {wanted:,}. "
        f"Raise `ulimit -n` to {needed:,}, or lower max_connections."
    )
    return fitting
