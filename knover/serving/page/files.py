"""Serving the page itself. These routes need no key, since the page is what asks for it."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, Response

from knover.config.options import Options
from knover.serving.errors import APIError
from knover.serving.scheduler import Scheduler

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no trusted types to be had, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or the browser would look up the hosts of links in a reply
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that modules of two releases are never mixed
}


def file_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router = APIRouter()
    folder = resources.files(__package__).joinpath("static")
    files = {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES}

    @router.get("/page/static/{name}")
    async def static_file(name: str) -> Response:
        if name not in files:
            raise APIError(404, "unknown_url", "The chat page has no such file.")
        return Response(files[name], headers=_HEADERS, media_type=_MEDIA_TYPES[PurePath(name).suffix])

    @router.get("/")
    async def chat_page() -> Response:
        return await static_file("index.html")

    return router
