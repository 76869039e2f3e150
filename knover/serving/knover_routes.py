"""Knover's own route."""

import dataclasses
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, NonNegativeInt

from knover.config.options import Options
from knover.data.dialogue import Dialogue, split_turns
from knover.data.message import SYSTEM, Message, alternating
from knover.decoding import draft
from knover.serving.errors import APIError
from knover.serving.event_stream import EventStream
from knover.serving.events import Finished, GenerationRequest
from knover.serving.options import ServerOptions
from knover.serving.request_body import check_limit, read_body
from knover.serving.scheduler import Scheduler


class Question(BaseModel):
    model_config = {"extra": "allow"}

    context: list[str] = Field(min_length=1)
    context_role: list[NonNegativeInt] | None = None
    knowledge: list[str] | None = None
    knowledge_role: list[NonNegativeInt] | None = None
    latent_id: NonNegativeInt | None = None


def error_body(error: APIError, options: Options) -> dict[str, Any]:
    return {
        "error_code": 1,
        "error_msg": str(error),
        "name": options.of(ServerOptions).bot_name,
        "reply": "",
        "extra_info": None,
    }


def knover_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router, server = APIRouter(prefix="/api"), options.of(ServerOptions)

    @router.post("/{api_name:path}")
    async def reply(api_name: str, request: Request) -> Response:
        if api_name != server.api_name:
            raise APIError(404, "not_found", f"The route here is /api/{server.api_name}.")
        body = await read_body(request, Question, server.max_request_bytes)
        context, knowledge = (_turns(body, field, server.max_request_turns) for field in ("context", "knowledge"))
        decoding = options.decoding
        if body.latent_id is not None:
            decoding = dataclasses.replace(decoding, latent_id=body.latent_id)
        asked = draft.Request(Dialogue(alternating(context), knowledge=knowledge or None), decoding)
        events = EventStream(scheduler, request, GenerationRequest([asked], wants_candidates=True))
        started = await events.started()
        (candidates,) = [event.candidates async for event in events.rest() if isinstance(event, Finished)]
        unused = [name for name, value in (body.model_extra or {}).items() if value]
        unused += [
            name for name in ("context_role", "knowledge_role") if getattr(body, name) and not options.records.use_role
        ]
        return JSONResponse(
            {
                "error_code": 0,
                "error_msg": "ok",
                "name": server.bot_name,
                "reply": candidates[0].text,
                "extra_info": "candidates\n" + "\n".join(f"{item.text} -- {item.score}" for item in candidates),
                "candidates": [candidate.to_json() for candidate in candidates],
                **started.extra_fields(),
                "notes": started.notes + [f"{name[:60]!a} has no effect here." for name in unused],
            }
        )

    return router


def _turns(body: Question, field: str, most: int) -> tuple[Message, ...]:
    """As in Knover, [SEP] divides an item."""
    texts, roles = getattr(body, field) or [], getattr(body, f"{field}_role")
    if roles and len(roles) != len(texts):
        raise APIError(400, "invalid_value", f"{field}_role needs one role for each item of {field}, or none.")
    turns = tuple(
        Message(SYSTEM, turn, roles[index] if roles else None)
        for index, text in enumerate(texts)
        for turn in split_turns(text)
    )
    check_limit(field, len(turns), "max_request_turns", most)
    return turns
