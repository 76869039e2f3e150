"""The chat page."""

import base64
import hashlib
import re
from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from knover.config.options import Options
from knover.serving.scheduler import Scheduler


def page_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router = APIRouter()
    page = resources.files(__package__).joinpath("chat.html").read_text("utf-8")
    policy = _content_policy(page)

    @router.get("/")
    async def chat_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    return router


def _content_policy(page: str) -> str:
    """A Content-Security-Policy that allows only the page's own script, and requests only to this server."""
    (script,) = re.findall("<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; connect-src 'self'; "
        "img-src data:; frame-ancestors 'none'"
    )
