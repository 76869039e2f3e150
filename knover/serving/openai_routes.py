"""OpenAI's API: the list of models, and the other routes put together."""

import time
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from knover.config.options import Options
from knover.serving.chat_routes import chat_routes
from knover.serving.completion_routes import completion_routes
from knover.serving.embedding_routes import embedding_routes
from knover.serving.errors import APIError
from knover.serving.options import ServerOptions
from knover.serving.scheduler import Scheduler


def openai_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router, name = APIRouter(prefix="/v1"), options.of(ServerOptions).bot_name
    model: dict[str, Any] = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "knover"}

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @router.get("/models/{asked:path}")
    async def show_model(asked: str) -> Response:
        if asked != name:
            raise APIError(404, "model_not_found", f"The one model here is {name}.", "model")
        return JSONResponse(model)

    for routes in (chat_routes, completion_routes, embedding_routes):
        router.include_router(routes(scheduler, options))
    return router
