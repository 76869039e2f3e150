"""The routes that only the page uses. For replies it uses OpenAI's."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from knover.config.options import Options
from knover.data.feedback.entries import Correction, Id, Prompt, Rating, Reply
from knover.serving.errors import APIError
from knover.serving.options import ServerOptions
from knover.serving.page.comparisons import comparison_routes
from knover.serving.page.options import PageOptions
from knover.serving.page.recorder import Author, Recorder, read_json
from knover.serving.scheduler import Scheduler


class _Source(BaseModel):
    text: str
    title: str = ""


class FeedbackRequest(BaseModel):
    """All that the user now says about one reply. It replaces whatever was sent with this id before."""

    id: Id
    conversation_id: Id
    prompt: Prompt
    sources: list[_Source] = []
    reply: Reply
    checksum: str | None = Field(None, max_length=64)
    """Of the model that wrote the reply, which may have been served before a restart."""
    label: bool | None = None
    better: Reply | None = None
    better_is_candidate: bool = False


def page_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router = APIRouter(prefix="/page")
    feedback_file = options.of(PageOptions).feedback_file
    recorder = Recorder(Path(feedback_file)) if feedback_file else None
    authors = [Author(task) for task in (scheduler.task, scheduler.partner) if task and recorder]
    # Beside a prompt of the largest size, there must be room for the replies and the sources.
    most_bytes = 2 * options.of(ServerOptions).max_request_bytes
    settings = _settings(scheduler, options) | {"checksum": authors[0].checksum if authors else None}

    @router.get("/settings")
    async def show_settings() -> Response:
        return JSONResponse(settings, headers={"Cache-Control": "no-store"})

    @router.post("/feedback")
    async def store_feedback(request: Request) -> Response:
        if not recorder:
            raise APIError(404, "no_feedback_file", "This server stores no feedback. Start it with feedback_file.")
        body = await read_json(request, FeedbackRequest, most_bytes)
        entry = _entry(body, authors)
        await recorder.record(entry)
        return JSONResponse({"id": entry.id})

    if recorder and scheduler.partner:
        router.include_router(comparison_routes(scheduler, options, recorder, authors))
    return router


def _settings(scheduler: Scheduler, options: Options) -> dict[str, Any]:
    server, decoding = options.of(ServerOptions), options.decoding
    defaults = {
        "temperature": decoding.temperature,
        "top_p": decoding.topp if "topp" in decoding.decoding_strategy else None,
        "top_k": decoding.topk if "topk" in decoding.decoding_strategy else None,
        "repetition_penalty": decoding.repetition_penalty,
        "max_tokens": decoding.max_dec_len,
        "num_samples": decoding.num_samples,
    }
    return {
        "name": server.bot_name,
        "defaults": defaults,
        "has_system_prompt": bool(options.records.system_prompt),
        "score_weights": options.ranking.score_weights,
        "limits": {"turns": server.max_request_turns, "bytes": server.max_request_bytes},
        "keeps_feedback": bool(options.of(PageOptions).feedback_file),
        "has_partner": scheduler.partner is not None,
    }


def _entry(body: FeedbackRequest, authors: list[Author]) -> Rating | Correction:
    if not body.reply.content.strip() or (body.better and not body.better.content.strip()):
        raise APIError(400, "invalid_value", "A reply that is rated or preferred must not be empty.")
    if body.better and body.label is not None:
        raise APIError(400, "invalid_value", "Send either label or better, and not both.")
    author = next((author for author in authors if author.checksum == body.checksum), authors[0])
    model = author.name if author.checksum == body.checksum else f"@{body.checksum or 'unknown'}"
    shared: dict[str, Any] = {
        "id": body.id,
        "conversation_id": body.conversation_id,
        "prompt": author.prompt(body.prompt),
        "knowledge": author.knowledge([source.model_dump() for source in body.sources]),
        "reply": body.reply.model_copy(update={"model": model}),
    }
    if not body.better:
        return Rating(**shared, label=body.label)
    writer = model if body.better_is_candidate else None
    return Correction(**shared, better=body.better.model_copy(update={"model": writer}))
