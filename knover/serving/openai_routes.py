"""OpenAI's chat completions and models."""

import dataclasses
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from knover.config.decoding_options import DecodingOptions
from knover.config.options import Options
from knover.data.dialogue import RowError
from knover.data.live import dialogue_of_messages
from knover.decoding import draft
from knover.decoding.ranking import UNFINISHED
from knover.decoding.reply_text import stop_texts
from knover.serving.errors import APIError
from knover.serving.event_stream import EventStream
from knover.serving.events import Delta, Finished, GenerationRequest, Started
from knover.serving.options import ServerOptions
from knover.serving.request_body import check_limit, read_body
from knover.serving.scheduler import Scheduler

_MOST_STOPS, _LONGEST_STOP = 4, 256
_LOWEST_TEMPERATURE = 1e-3
# Parameters that we do not implement, each with the values that ask for nothing.
_ONLY_IF_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "store"), (0,)),
    **dict.fromkeys(("tools", "functions", "logit_bias"), ([], {})),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("audio", "prediction", "reasoning_effort", "verbosity", "web_search_options"), ()),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
_ABOUT_THE_CLIENT = ("user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")


class Completion(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    messages: list[dict[str, Any]]
    model: str | None = None
    n: int | None = Field(None, ge=1)
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=1)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    candidates: bool = False


def error_body(error: APIError) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
    kind = kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def openai_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router, name = APIRouter(prefix="/v1"), options.of(ServerOptions).bot_name
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "knover"}

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @router.get("/models/{asked:path}")
    async def show_model(asked: str) -> Response:
        if asked != name:
            raise APIError(404, "model_not_found", f"The one model here is {name}.", "model")
        return JSONResponse(model)

    @router.post("/chat/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, Completion, options.of(ServerOptions).max_request_bytes)
        events = EventStream(scheduler, request, _generation_request(body, options))
        answer = _Answer(body, name, await events.started())
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(answer.stream(events.rest()), media_type="text/event-stream", headers=headers)
        return JSONResponse(answer.whole([event async for event in events.rest() if isinstance(event, Finished)]))

    return router


def _generation_request(body: Completion, options: Options) -> GenerationRequest:
    for param, value in (body.model_extra or {}).items():
        if value is not None and param not in _ABOUT_THE_CLIENT and value not in _ONLY_IF_OFF.get(param, ()):
            code = "unsupported_parameter" if param in _ONLY_IF_OFF else "unknown_parameter"
            raise APIError(400, code, f"{param[:60]!a} is not supported. Leave it out.", param[:60])
    limits = options.of(ServerOptions)
    check_limit("messages", len(body.messages), "max_request_turns", limits.max_request_turns)
    check_limit("n", body.n or 1, "max_request_choices", limits.max_request_choices)
    for param in ("max_tokens", "max_completion_tokens"):
        check_limit(param, getattr(body, param) or 1, "max_request_tokens", limits.max_request_tokens)
    stop = stop_texts(body.stop)
    check_limit("stop", len(stop), "texts", _MOST_STOPS)
    check_limit("stop", max(map(len, stop), default=0), "characters", _LONGEST_STOP)
    try:
        dialogue = dialogue_of_messages(body.messages)
    except RowError as error:
        raise APIError(400, "invalid_value", f"messages: {error}", "messages") from None
    decoding = _decoding(body, options.decoding)
    requests = [draft.Request(dialogue, decoding, stop, data_id=choice) for choice in range(body.n or 1)]
    return GenerationRequest(requests, bool(body.stream), body.candidates, needs_whole_turn=True)


def _decoding(body: Completion, usual: DecodingOptions) -> DecodingOptions:
    """What the request leaves out is as the conf has it."""
    changes: dict[str, Any] = {
        "generate_seed": body.seed,
        "max_dec_len": body.max_completion_tokens or body.max_tokens,
        "repetition_penalty": body.repetition_penalty,
    }
    if body.top_p == 0 or (body.temperature is not None and body.temperature < _LOWEST_TEMPERATURE):
        changes |= {"decoding_strategy": "topk_sampling", "topk": 1, "num_samples": 1, "temperature": 1.0}
    else:
        changes |= {"temperature": body.temperature, "topk": body.top_k, "topp": body.top_p}
        if body.top_k or body.top_p:
            filters = []
            if body.top_k or "topk" in usual.decoding_strategy:
                filters.append("topk")
            if body.top_p or "topp" in usual.decoding_strategy:
                filters.append("topp")
            changes["decoding_strategy"] = "_".join([*filters, "sampling"])
    return dataclasses.replace(usual, **{name: value for name, value in changes.items() if value is not None})


class _Answer:
    def __init__(self, body: Completion, model: str, started: Started) -> None:
        self._body = body
        self._started = started
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._notes = {"notes": started.notes} if started.notes else {}

    def whole(self, finished: list[Finished]) -> dict[str, Any]:
        choices = [
            {"message": {"role": "assistant", "content": event.candidates[0].text, "refusal": None}, **self._end(event)}
            for event in sorted(finished, key=lambda event: event.choice)
        ]
        return {**self._head, "object": "chat.completion", "choices": choices, **self._usage(finished), **self._notes}

    async def stream(self, events: AsyncIterator[Delta | Finished]) -> AsyncIterator[str]:
        def chunk(*choices: dict[str, Any], **more: Any) -> str:
            return _event({**self._head, "object": "chat.completion.chunk", "choices": choices, **more})

        def delta(choice: int, **content: str) -> dict[str, Any]:
            return {"index": choice, "delta": content, "logprobs": None, "finish_reason": None}

        finished = []
        for choice in range(self._body.n or 1):
            yield chunk(delta(choice, role="assistant", content=""), **self._notes)
        try:
            async for event in events:
                if isinstance(event, Delta):
                    yield chunk(delta(event.choice, content=event.text))
                else:
                    finished.append(event)
                    yield chunk({"delta": {}, **self._end(event)})
        except APIError as error:
            yield _event(error_body(error))
            return
        if (self._body.stream_options or {}).get("include_usage"):
            yield chunk(**self._usage(finished))
        yield "data: [DONE]\n\n"

    def _end(self, event: Finished) -> dict[str, Any]:
        reason = "length" if event.candidates[0].demoted == UNFINISHED else "stop"
        more = {"candidates": [candidate.to_json() for candidate in event.candidates]} if self._body.candidates else {}
        return {"index": event.choice, "logprobs": None, "finish_reason": reason, **more}

    def _usage(self, finished: list[Finished]) -> dict[str, Any]:
        prompt, written = self._started.prompt_tokens, sum(len(event.candidates[0].token_ids) for event in finished)
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}}


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
