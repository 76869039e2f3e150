"""OpenAI's chat completions: from the request's fields to what the scheduler generates."""

import json
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from knover.config.options import Options
from knover.data.dialogue import Dialogue, RowError
from knover.data.live import request_dialogue
from knover.decoding import draft
from knover.serving.chat_answer import ChatAnswer
from knover.serving.errors import APIError
from knover.serving.event_stream import EventStream
from knover.serving.events import GenerationRequest
from knover.serving.openai_requests import SamplingRequest
from knover.serving.openai_responses import event_response, json_response
from knover.serving.options import ServerOptions
from knover.serving.request_body import check_limit, read_body
from knover.serving.scheduler import Scheduler

_MOST_TOOLS = 128
"""OpenAI's limit."""
# What clients send for "none" where their language cannot tell an empty list from an empty map, or false from 0.
_OTHER_WORDS_FOR_NONE: dict[str, object] = {"logit_bias": [], "tools": {}, "functions": {}, "logprobs": 0}


class ChatRequest(SamplingRequest):
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {
        "audio": (),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    }

    messages: list[dict[str, Any]]
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    functions: list[dict[str, Any]] | None = None
    function_call: Literal["auto", "none"] | dict[str, Any] | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    # The rest are not OpenAI's.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    num_samples: int | None = Field(None, ge=1)
    candidates: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_empty_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value for name, value in body.items() if value is False or value != _OTHER_WORDS_FOR_NONE.get(name)
        }

    @property
    def uses_functions(self) -> bool:
        """Whether it has the older form of tools, and so expects a function_call in the answer."""
        return bool(self.functions and not self.tools)


def chat_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router = APIRouter()

    @router.post("/chat/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, ChatRequest, options.of(ServerOptions).max_request_bytes)
        answer = await start_chat(scheduler, request, body)
        return event_response(answer.chunks()) if body.stream else await json_response(await answer.whole())

    return router


async def start_chat(
    scheduler: Scheduler, request: Request, body: ChatRequest, uses_partner: bool = False
) -> ChatAnswer:
    """Submit the request, and wait until it is admitted. Raises APIError."""
    task = scheduler.partner if uses_partner and scheduler.partner else scheduler.task
    generation = GenerationRequest(_choices(body, task.options), bool(body.stream), body.candidates, uses_partner)
    events = EventStream(scheduler, request, generation)
    return ChatAnswer(body, scheduler.task.options.of(ServerOptions).bot_name, await events.started(), events)


def _choices(body: ChatRequest, options: Options) -> list[draft.Request]:
    body.check_other_fields()
    limits, num_choices = options.of(ServerOptions), body.n or 1
    check_limit("messages", len(body.messages), "max_request_turns", limits.max_request_turns)
    check_limit("n", num_choices, "max_request_choices", limits.max_request_choices)
    check_limit("tools", len(body.tools or body.functions or ()), "tools", _MOST_TOOLS)
    if body.top_logprobs and body.logprobs is False:
        raise APIError(400, "invalid_value", "top_logprobs needs logprobs. Set logprobs to true.", "top_logprobs")
    if body.num_samples:
        most = limits.max_request_choices * options.decoding.num_samples // num_choices
        check_limit("num_samples", body.num_samples, "max_request_choices times the conf's num_samples, over n", most)
    decoding = body.decoding(
        options,
        body.max_completion_tokens or body.max_tokens,
        logprobs=body.logprobs,
        top_logprobs=body.top_logprobs,
        num_samples=body.num_samples,
        parse_reply=None if options.is_given("parse_reply") else True,
        **_tool_options(body),
    )
    if body.num_samples and decoding.decoding_strategy == "beam_search":
        message = "num_samples: this server uses beam search. Leave it out, or send top_k or top_p to sample instead."
        raise APIError(400, "invalid_value", message, "num_samples")
    dialogue, stop, variables = _dialogue(body), body.stop_texts(), _template_variables(body)
    return [
        draft.Request(dialogue, decoding, stop, choice, template_variables=variables, needs_whole_turn=True)
        for choice in range(num_choices)
    ]


def _dialogue(body: ChatRequest) -> Dialogue:
    try:
        dialogue = request_dialogue(body.messages)
    except RowError as error:
        raise APIError(400, "invalid_value", f"messages: {error}", "messages") from None
    continues = dialogue.reply is not None
    for name, expected in (("continue_final_message", continues), ("add_generation_prompt", not continues)):
        if getattr(body, name) not in (None, expected):
            message = f"{name}: a last message from the assistant is always continued, and no other. Leave it out."
            raise APIError(400, "invalid_value", message, name)
    return dialogue


def _tool_options(body: ChatRequest) -> dict[str, Any]:
    if not body.uses_functions:
        return {"tools": body.tools, "tool_choice": body.tool_choice, "parallel_tool_calls": body.parallel_tool_calls}
    choice = body.function_call
    return {
        "tools": body.functions,
        "tool_choice": {"type": "function", "function": choice} if isinstance(choice, dict) else choice,
        "parallel_tool_calls": False,
    }


def _template_variables(body: ChatRequest) -> str:
    """reasoning_effort and verbosity go to the template, and a note says so if that has no use for them."""
    variables: dict[str, Any] = {}
    if body.reasoning_effort == "none":
        variables["enable_thinking"] = False
    elif body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    if body.verbosity:
        variables["verbosity"] = body.verbosity
    variables |= body.chat_template_kwargs or {}
    return json.dumps(variables) if variables else ""
