"""Knover's own route."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, NonNegativeInt

from knover.config.options import Options
from knover.data.dialogue import Dialogue, split_turns
from knover.data.message import SYSTEM, Message, alternating
from knover.decoding import draft
from knover.serving.exchange import Exchange, check_limit, read_body
from knover.serving.options import ServerOptions
from knover.serving.orders import Finished, Refusal, Work
from knover.serving.scheduler import Scheduler


class Question(BaseModel):
    model_config = {"extra": "allow"}

    context: list[str] = Field(min_length=1)
    context_role: list[NonNegativeInt] | None = None
    knowledge: list[str] | None = None
    knowledge_role: list[NonNegativeInt] | None = None


def error_body(refusal: Refusal, options: Options) -> dict[str, Any]:
    return {
        "error_code": 1,
        "error_msg": str(refusal),
        "name": options.of(ServerOptions).bot_name,
        "reply": "",
        "extra_info": None,
    }


def knover_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router, server = APIRouter(prefix="/api"), options.of(ServerOptions)

    @router.post("/{api_name:path}")
    async def reply(api_name: str, request: Request) -> Response:
        if api_name != server.api_name:
            raise Refusal(404, "not_found", f"The route here is /api/{server.api_name}.")
        body = await read_body(request, Question, server.max_request_bytes)
        context, knowledge = (_turns(body, field, server.max_request_turns) for field in ("context", "knowledge"))
        asked = draft.Request(Dialogue(alternating(context), knowledge=knowledge or None), options.decoding)
        exchange = Exchange(scheduler, request, Work([asked], wants_candidates=True))
        notes = (await exchange.started()).notes
        (candidates,) = [event.candidates async for event in exchange.rest() if isinstance(event, Finished)]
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
                "notes": notes + [f"{name[:60]!a} has no effect here." for name in unused],
            }
        )

    return router


def _turns(body: Question, field: str, most: int) -> tuple[Message, ...]:
    """As in Knover, [SEP] divides an item."""
    texts, roles = getattr(body, field) or [], getattr(body, f"{field}_role")
    if roles and len(roles) != len(texts):
        raise Refusal(400, "invalid_value", f"{field}_role needs one role for each item of {field}, or none.")
    turns = tuple(
        Message(SYSTEM, turn, roles[index] if roles else None)
        for index, text in enumerate(texts)
        for turn in split_turns(text)
    )
    check_limit(field, len(turns), "max_request_turns", most)
    return turns
