"""The routes, the key and the errors, put together."""

import base64
import hashlib
import hmac
import json
import re
from importlib import resources

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from knover.config.options import Options
from knover.serving import knover_routes, openai_routes
from knover.serving.errors import APIError
from knover.serving.options import ServerOptions
from knover.serving.scheduler import Scheduler

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 413: {"Connection": "close"}}


def make_app(scheduler: Scheduler, options: Options) -> FastAPI:
    own = options.of(ServerOptions)
    app = FastAPI(openapi_url=None)  # its pages would load outside assets
    page = resources.files(__package__).joinpath("chat.html").read_text("utf-8")
    policy = _content_policy(page)

    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), own.api_key.encode())
        if own.api_key and not (is_right and scheme.lower() == "bearer"):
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

    @app.get("/")
    async def chat_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    @app.get("/health")
    async def health() -> Response:
        status, code = ("draining", 503) if scheduler.is_draining else ("ok", 200)
        return JSONResponse({"status": status, **scheduler.status()}, code)

    for routes in (openai_routes.openai_routes, knover_routes.knover_routes):
        app.include_router(routes(scheduler, options), dependencies=[Depends(check_key)])
    return app


def _content_policy(page: str) -> str:
    """A Content-Security-Policy that allows only the page's own script, and requests only to this server."""
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; connect-src 'self'; "
        "img-src data:; frame-ancestors 'none'"
    )
