"""A log line and a count for each request. Neither has any of its text."""

import logging
import time
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any
from urllib.parse import quote

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from knover.serving.errors import APIError, client_disconnected
from knover.serving.metrics import Metrics, Usage

logger = logging.getLogger(__name__)

_ROUTINE_PATHS = ("/health", "/metrics", "/page/settings", "/page/static/")
_LONGEST_FIELD = 100


@dataclass
class _Outcome:
    error: APIError | None = None
    usages: list[Usage] = field(default_factory=list)


def note_error(state: dict[str, Any], error: APIError) -> None:
    """Record why a request ended, even in mid-response. `state` is its ASGI scope's. The first cause counts."""
    outcome = _outcome(state)
    outcome.error = outcome.error or error


def note_usage(state: dict[str, Any], usage: Usage) -> None:
    _outcome(state).usages.append(usage)


def _outcome(state: dict[str, Any]) -> _Outcome:
    outcome: _Outcome = state.setdefault("outcome", _Outcome())
    return outcome


class RequestLog:
    """ASGI middleware. It also gives each response the X-Request-Id that its line has."""

    def __init__(self, app: ASGIApp, metrics: Metrics, writes_lines: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._writes_lines = writes_lines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, request_id = time.monotonic(), f"req_{uuid.uuid4().hex[:16]}"
        outcome = _outcome(scope.setdefault("state", {}))
        status, is_complete = 500, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["X-Request-Id"] = request_id
            else:
                is_complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
            if not is_complete:
                note_error(scope["state"], client_disconnected())
        except Exception:
            status = 500
            raise
        finally:
            seconds = time.monotonic() - began
            if outcome.error:
                status = outcome.error.status
            route = _route(scope)
            self._metrics.requests.labels(route, status).inc()
            self._metrics.request_seconds.labels(route).observe(seconds)
            if self._writes_lines:
                is_routine = status < 400 and scope["path"].startswith(_ROUTINE_PATHS)
                level = logging.DEBUG if is_routine else logging.INFO
                logger.log(level, _line(scope, status, request_id, seconds, outcome))


def _route(scope: Scope) -> str:
    """The path without the parts that a client chooses, so that the metrics have few labels."""
    template: str | None = getattr(scope.get("route"), "path_format", None)
    if template is None:
        return "other"
    path: str = scope["path"]
    own_part = template.format(**scope["path_params"])  # a router may have put a prefix before it
    return path.removesuffix(own_part) + template if path.endswith(own_part) else template


def _line(scope: Scope, status: int, request_id: str, seconds: float, outcome: _Outcome) -> str:
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    client = scope["client"][0] if scope.get("client") else "-"
    words = [now, *(quote(text, safe="/:")[:_LONGEST_FIELD] for text in (client, scope["method"], scope["path"]))]
    words += [str(status), f"id={request_id}", f"seconds={seconds:.3f}"]
    if outcome.error:
        words.append(f"error={outcome.error.code}")  # its message may quote the request
    for name in ("queue_seconds", "first_token_seconds"):
        if times := [value for usage in outcome.usages if (value := getattr(usage, name)) is not None]:
            words.append(f"{name}={min(times):.3f}")
    for name in ("prompt_tokens", "cached_tokens", "generated_tokens"):
        if count := sum(getattr(usage, name) for usage in outcome.usages):
            words.append(f"{name}={count}")
    return " ".join(words)
