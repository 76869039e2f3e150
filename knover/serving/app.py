"""The routes, the key and the errors, put together."""

import hmac
import json
import unicodedata

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from knover.config.options import Options
from knover.serving import knover_routes, openai_responses, openai_routes
from knover.serving.errors import APIError
from knover.serving.options import ServerOptions
from knover.serving.origins import OriginPolicy
from knover.serving.page.files import file_routes
from knover.serving.page.routes import page_routes
from knover.serving.request_log import RequestLog, note_error
from knover.serving.scheduler import Scheduler

_OPEN_ROUTES = [
    file_routes,
]
_KEYED_ROUTES = [
    openai_routes.openai_routes,
    knover_routes.knover_routes,
    page_routes,
]
"""These need api_key, if it is set."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 413: {"Connection": "close"}}


def make_app(scheduler: Scheduler, options: Options, listening_address: str) -> FastAPI:
    own = options.of(ServerOptions)
    app = FastAPI(openapi_url=None)  # its pages would load outside assets

    async def check_key(request: Request) -> None:
        if own.api_key and not _has_key(request, own.api_key):
            raise APIError(401, "invalid_api_key", "Send the server's API key, as Authorization: Bearer KEY.")

    @app.exception_handler(APIError)
    async def refuse(request: Request, error: APIError) -> Response:
        note_error(request.scope["state"], error)
        return error_response(options, request.scope["path"], error)

    @app.exception_handler(Exception)
    async def report_failure(request: Request, error: Exception) -> Response:
        return await refuse(request, APIError(500, "server_error", "The request failed. The server's log says why."))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. POST to /v1/chat/completions or /api/{own.api_name}."
        return await refuse(request, APIError(error.status_code, "unknown_url", message))

    @app.get("/health")
    async def health() -> Response:
        status, code = ("draining", 503) if scheduler.is_draining else ("ok", 200)
        return JSONResponse({"status": status, **scheduler.status()}, code)

    @app.get("/metrics", dependencies=[Depends(check_key)])
    async def metrics() -> Response:
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for routes in _OPEN_ROUTES:
        app.include_router(routes(scheduler, options))
    for routes in _KEYED_ROUTES:
        app.include_router(routes(scheduler, options), dependencies=[Depends(check_key)])
    _add_middleware(app, scheduler, options, OriginPolicy(own, listening_address))
    return app


def error_response(options: Options, path: str, error: APIError) -> Response:
    is_knovers = path.startswith("/api/")
    body = knover_routes.error_body(error, options) if is_knovers else openai_responses.error_body(error)
    # As ASCII, since the message may quote half a character.
    return Response(json.dumps(body), error.status, _HEADERS.get(error.status), "application/json")


def _add_middleware(app: FastAPI, scheduler: Scheduler, options: Options, policy: OriginPolicy) -> None:
    """A request passes them from the last to the first."""
    if policy.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=policy.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    app.add_middleware(_OriginCheck, policy=policy, options=options)
    app.add_middleware(RequestLog, metrics=scheduler.metrics, writes_lines=options.of(ServerOptions).log_requests)


class _OriginCheck:
    """ASGI middleware. Starlette's own checks only the Host, and its refusal names no remedy."""

    def __init__(self, app: ASGIApp, policy: OriginPolicy, options: Options) -> None:
        self._app = app
        self._policy = policy
        self._options = options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, respond = Headers(scope=scope), self._app
        try:
            self._policy.check(headers.get("host"), headers.get("origin"), local_address=scope["server"][0])
        except APIError as error:
            note_error(scope["state"], error)
            respond = error_response(self._options, scope["path"], error)
        await respond(scope, receive, send)


def _has_key(request: Request, api_key: str) -> bool:
    """Keyboards differ in how they compose an accent, so both keys are normalised."""
    header = request.headers.get("authorization", "").encode("latin-1").decode(errors="replace")  # it is sent as UTF-8
    scheme, _, given = header.partition(" ")
    given_bytes, expected = (unicodedata.normalize("NFC", key.strip()).encode() for key in (given, api_key))
    return hmac.compare_digest(given_bytes, expected) and scheme.lower() == "bearer"
