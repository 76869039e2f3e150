"""Blind comparisons of two models. Until the vote is stored, only the server knows which model wrote which reply."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, TypeAdapter, ValidationError

from knover.config.options import Options
from knover.data.feedback.entries import Choice, Id, Prompt, Reply, Turn, Vote
from knover.serving.chat_routes import ChatRequest, start_chat
from knover.serving.errors import APIError
from knover.serving.options import ServerOptions
from knover.serving.page.options import PageOptions
from knover.serving.page.recorder import Author, Recorder, read_json
from knover.serving.scheduler import Scheduler

MAX_COMPARISONS = 500
"""How many are held in memory. The oldest then makes way, and can no longer be voted on."""
_FIELDS = {"messages", "seed", "temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "num_samples"}
_PROMPT: TypeAdapter[list[Turn]] = TypeAdapter(Prompt)


class VoteRequest(BaseModel):
    id: Id
    conversation_id: Id
    choice: Choice


@dataclass
class _Side:
    reply: Reply
    name: str
    checksum: str
    sources: list[dict[str, Any]]
    notes: list[str]

    def before_the_vote(self) -> dict[str, Any]:
        """Only the text. Scores, counts of tokens, sources and notes on cuts would all tell the models apart."""
        return {"content": self.reply.content, "is_unfinished": self.reply.is_unfinished}

    def after_the_vote(self) -> dict[str, Any]:
        model = {"name": self.name, "checksum": self.checksum}
        return model | {"reasoning": self.reply.reasoning_content, "sources": self.sources, "notes": self.notes}


@dataclass
class _Comparison:
    messages: list[Turn]
    a: _Side
    b: _Side
    partner: Literal["a", "b"]
    choice: Choice | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


def comparison_routes(scheduler: Scheduler, options: Options, recorder: Recorder, authors: list[Author]) -> APIRouter:
    """`authors` has the server's own model, and then its partner."""
    router, server = APIRouter(), options.of(ServerOptions)
    names = (server.bot_name, options.of(PageOptions).partner_name)
    comparisons: dict[str, _Comparison] = {}

    async def ask(request: Request, body: ChatRequest, uses_partner: bool) -> _Side:
        started = await start_chat(scheduler, request, body, uses_partner)
        answer = await started.whole()
        (choice,) = answer["choices"]
        reply = Reply(
            content=choice["message"]["content"] or "",
            reasoning_content=choice["message"].get("reasoning_content") or "",
            model=authors[uses_partner].name,
            is_unfinished=choice["finish_reason"] == "length",
        )
        sources, notes = answer.get("sources") or [], answer.get("notes", [])
        return _Side(reply, names[uses_partner], authors[uses_partner].checksum, sources, notes)

    @router.post("/comparisons")
    async def compare(request: Request) -> Response:
        body = await read_json(request, ChatRequest, server.max_request_bytes)
        messages = _checked_messages(body)
        # Both replies come at once and whole, since a model's speed would give it away.
        asking = [asyncio.create_task(ask(request, body, uses_partner)) for uses_partner in (False, True)]
        try:
            own, partner = await asyncio.gather(*asking)
        finally:
            for task in asking:  # if one model has refused, the other need not go on
                task.cancel()
        if secrets.randbelow(2):
            comparison = _Comparison(messages, a=own, b=partner, partner="b")
        else:
            comparison = _Comparison(messages, a=partner, b=own, partner="a")
        comparison_id = secrets.token_hex(12)
        comparisons[comparison_id] = comparison
        while len(comparisons) > MAX_COMPARISONS:
            del comparisons[next(iter(comparisons))]
        sides = {"a": comparison.a.before_the_vote(), "b": comparison.b.before_the_vote()}
        return JSONResponse({"id": comparison_id, **sides})

    @router.post("/votes")
    async def vote(request: Request) -> Response:
        body = await read_json(request, VoteRequest, server.max_request_bytes)
        comparison = comparisons.get(body.id)
        if not comparison:
            message = "The server no longer has this comparison: it is too old, or the server was restarted. Retry it."
            raise APIError(410, "comparison_expired", message)
        async with comparison.lock:
            if comparison.choice is None:  # a second vote would not be blind, so the first stands
                await recorder.record(_entry(comparison, body, authors))
                comparison.choice = body.choice
        sides = {"a": comparison.a.after_the_vote(), "b": comparison.b.after_the_vote()}
        return JSONResponse({"choice": comparison.choice, "partner": comparison.partner, **sides})

    return router


def _checked_messages(body: ChatRequest) -> list[Turn]:
    """A comparison takes only what a line of feedback can record."""
    if body.model_fields_set - _FIELDS:
        raise APIError(400, "unsupported_parameter", f"A comparison takes only {', '.join(sorted(_FIELDS))}.")
    try:
        return _PROMPT.validate_python(body.messages)
    except ValidationError as error:
        raise APIError(400, "invalid_value", f"messages: {error.errors()[0]['msg']}.", "messages") from None


def _entry(comparison: _Comparison, body: VoteRequest, authors: list[Author]) -> Vote:
    """Where the two models were given different input, the vote records the winner's, which training learns from."""
    winner = "b" if body.choice == "b" else "a"
    author = authors[winner == comparison.partner]
    return Vote(
        id=body.id,
        conversation_id=body.conversation_id,
        prompt=author.prompt(comparison.messages),
        knowledge=author.knowledge(getattr(comparison, winner).sources),
        a=comparison.a.reply,
        b=comparison.b.reply,
        partner=comparison.partner,
        choice=body.choice,
    )
