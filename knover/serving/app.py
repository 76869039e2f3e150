"""The routes, the key and the errors, put together."""

import hmac
import json
import unicodedata

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from knover.config.options import Options
from knover.serving import knover_routes, openai_routes, page_routes
from knover.serving.errors import APIError
from knover.serving.options import ServerOptions
from knover.serving.scheduler import Scheduler

_OPEN_ROUTES = [
    page_routes.page_routes,
]
_KEYED_ROUTES = [
    openai_routes.openai_routes,
    knover_routes.knover_routes,
]
"""These need api_key, if it is set."""
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 413: {"Connection": "close"}}


def make_app(scheduler: Scheduler, options: Options) -> FastAPI:
    own = options.of(ServerOptions)
    app = FastAPI(openapi_url=None)  # its pages would load outside assets

    async def check_key(request: Request) -> None:
        if own.api_key and not _has_key(request, own.api_key):
            raise APIError(401, "invalid_api_key", "Send the server's API key, as Authorization: Bearer KEY.")

    @app.exception_handler(APIError)
    async def refuse(request: Request, error: APIError) -> Response:
        is_knovers = request.url.path.startswith("/api/")
        body = knover_routes.error_body(error, options) if is_knovers else openai_routes.error_body(error)
        # As ASCII, since the message may quote half a character.
        return Response(json.dumps(body), error.status, _HEADERS.get(error.status), "application/json")

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. POST to /v1/chat/completions or /api/{own.api_name}."
        return await refuse(request, APIError(error.status_code, "unknown_url", message))

    @app.get("/health")
    async def health() -> Response:
        status, code = ("draining", 503) if scheduler.is_draining else ("ok", 200)
        return JSONResponse({"status": status, **scheduler.status()}, code)

    for routes in _OPEN_ROUTES:
        app.include_router(routes(scheduler, options))
    for routes in _KEYED_ROUTES:
        app.include_router(routes(scheduler, options), dependencies=[Depends(check_key)])
    return app


def _has_key(request: Request, api_key: str) -> bool:
    """Keyboards differ in how they compose an accent, so both keys are normalised."""
    header = request.headers.get("authorization", "").encode("latin-1").decode(errors="replace")  # it is sent as UTF-8
    scheme, _, given = header.partition(" ")
    given_bytes, expected = (unicodedata.normalize("NFC", key.strip()).encode() for key in (given, api_key))
    return hmac.compare_digest(given_bytes, expected) and scheme.lower() == "bearer"
