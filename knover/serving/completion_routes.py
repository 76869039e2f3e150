"""OpenAI's completions: continuing a raw prompt and, with echo and logprobs, scoring the prompt itself."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic import Field

from knover.common.steps import Steps
from knover.config.options import Options
from knover.data.dialogue import Dialogue
from knover.data.live import raw_example
from knover.decoding import draft
from knover.decoding.prompt_scores import prompt_logprobs
from knover.decoding.ranking import Candidate
from knover.decoding.token_logprobs import TokenLogprob
from knover.decoding.tokenizing import tokenizing
from knover.serving.errors import APIError
from knover.serving.event_stream import EventStream, compute
from knover.serving.events import Delta, Finished, GenerationRequest, Started
from knover.serving.openai_requests import SamplingRequest
from knover.serving.openai_responses import Json, event_response, head, json_response, usage
from knover.serving.options import ServerOptions
from knover.serving.request_body import check_limit, read_body
from knover.serving.scheduler import Scheduler
from knover.tasks.generation.task import DialogGeneration

Prompt = str | tuple[int, ...]

_DEFAULT_MAX_TOKENS = 16
_MOST_ECHOED_LOGPROBS = 5
_NOTHING = Candidate("", (), 0.0, 0.0, finish_reason="length")


class CompletionRequest(SamplingRequest):
    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {"suffix": ("",)}
    MOST_STOPS: ClassVar[int] = 16  # some of lm-evaluation-harness's tasks send more than OpenAI's four

    prompt: Any = None
    max_tokens: int | None = Field(None, ge=0)
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int | None = Field(None, ge=1)

    def prompts(self) -> list[Prompt]:
        given = "" if self.prompt is None else self.prompt
        items = given if isinstance(given, list) and not _is_token_ids(given) else [given]
        if not items or not all(isinstance(item, str) or _is_token_ids(item) for item in items):
            message = "prompt: expected a text, a list of token ids, or a list of either, and no empty list."
            raise APIError(400, "invalid_value", message, "prompt")
        return [item if isinstance(item, str) else tuple(item) for item in items]


class Echo(NamedTuple):
    text: str
    num_tokens: int
    first_token: TokenLogprob
    """Nothing precedes it, so it has no log-probability."""
    logprobs: list[TokenLogprob]
    """Of the other tokens, if the request asks for them."""


@dataclass(frozen=True)
class ReadPrompts:
    prompts: Sequence[Prompt]
    num_top: int | None
    """None: the prompts are not scored."""
    step_tokens: int

    def run(self, task: DialogGeneration) -> Steps[list[Echo]]:
        tokenizer, model, echoes = task.tokenizer, task.model, []
        is_scorable = tokenizer.record_style == "chat" and model.config.context_attention == "causal"
        if self.num_top is not None and not is_scorable:
            message = "This model only scores replies, so it has no logprobs for a prompt. Leave out echo or logprobs."
            raise APIError(400, "unsupported_parameter", message, "echo")
        for prompt in self.prompts:
            read = partial(raw_example, task.new_builder(), model.config, prompt)
            record = (yield from tokenizing(len(prompt), read))[0].record
            logprobs = []
            if self.num_top is not None:
                logprobs = yield from prompt_logprobs(
                    model, task.backend, tokenizer, record, self.num_top, self.step_tokens
                )
            first = TokenLogprob(record.token_ids[0], tokenizer.bytes_of(record.token_ids[0]), 0.0)
            text = prompt if isinstance(prompt, str) else tokenizer.spell(prompt)
            echoes.append(Echo(text, len(record), first, logprobs))
        return echoes


def completion_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router, server = APIRouter(), options.of(ServerOptions)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionRequest, server.max_request_bytes)
        try:
            answer = await _start(scheduler, request, body, options)
        except APIError as error:
            if error.param == "messages":
                error.param = "prompt"
            raise
        return event_response(answer.chunks()) if body.stream else await json_response(await answer.whole())

    return router


async def _start(scheduler: Scheduler, request: Request, body: CompletionRequest, options: Options) -> "_Answer":
    prompts = body.prompts()
    choices = _choices(body, prompts, options)
    echoes: list[Echo] = []
    if body.echo or body.max_tokens == 0:
        reading = ReadPrompts(prompts, body.logprobs if body.echo else None, scheduler.max_batch_tokens)
        echoes = await compute(scheduler, request, reading, _num_tokens if body.max_tokens == 0 else None)
    if body.max_tokens == 0:
        return _Answer(body, options, echoes, Started(_num_tokens(echoes), []), None)
    events = EventStream(scheduler, request, GenerationRequest(choices, bool(body.stream)))
    return _Answer(body, options, echoes, await events.started(), events)


def _num_tokens(echoes: list[Echo]) -> int:
    return sum(echo.num_tokens for echo in echoes)


def _choices(body: CompletionRequest, prompts: Sequence[Prompt], options: Options) -> list[draft.Request]:
    body.check_other_fields()
    kept = body.n or 1
    tried = body.best_of or kept
    if tried < kept or (tried > kept and body.stream):
        message = "best_of: expected at least n, and with stream no more than n."
        raise APIError(400, "invalid_value", message, "best_of")
    most = options.of(ServerOptions).max_request_choices
    check_limit("best_of" if body.best_of else "n", tried, "max_request_choices", most)
    check_limit("prompt", len(prompts) * tried, "max_request_choices, for all the prompts together", most)
    if body.echo:
        check_limit("logprobs", body.logprobs or 0, "with echo", _MOST_ECHOED_LOGPROBS)

    own: dict[str, Any] = {"logprobs": body.logprobs is not None, "top_logprobs": body.logprobs or 0}
    if body.min_tokens is None and not options.is_given("min_dec_len"):
        own["min_dec_len"] = 0  # a prompt may be complete as it is
    decoding, stop = body.decoding(options, body.max_tokens or _DEFAULT_MAX_TOKENS, **own), body.stop_texts()
    return [
        draft.Request(Dialogue(()), decoding, stop, choice, raw_prompt=prompt)
        for prompt in prompts
        for choice in range(tried)
    ]


class _Answer:
    def __init__(
        self,
        body: CompletionRequest,
        options: Options,
        echoes: Sequence[Echo],
        started: Started,
        events: EventStream | None,
    ) -> None:
        """`events` is None with max_tokens=0, where nothing is generated."""
        self._body = body
        self._echoes = echoes if body.echo else ()
        self._started = started
        self._events = events
        self._head = head("cmpl", options.of(ServerOptions).bot_name) | {"object": "text_completion"}
        self._kept = body.n or 1
        self._tried = body.best_of or self._kept
        prompts = body.prompts()
        self._num_prompts = len(prompts)
        # For each choice, where its next token starts in the prompt and the completion together.
        self._offsets = [
            len(prompt) if isinstance(prompt, str) and not body.echo else 0
            for prompt in prompts
            for _ in range(self._kept)
        ]

    async def whole(self) -> Json:
        finished = {event.choice: event.candidates[0] async for event in self._rest() if isinstance(event, Finished)}
        choices: list[Json] = []
        for prompt in range(self._num_prompts):
            replies = [finished[prompt * self._tried + choice] for choice in range(self._tried)]
            if self._tried > self._kept:
                replies = sorted(replies, key=lambda reply: -reply.decode_score)[: self._kept]
            for reply in replies:
                choices.append(self._choice(len(choices), reply.text, reply.logprobs, reply.finish_reason, True))
        used = usage(self._started.prompt_tokens, finished.values())
        return {**self._head, "choices": choices, "usage": used, **self._started.extra_fields()}

    async def chunks(self) -> AsyncIterator[Json]:
        fields = self._head | ({"usage": None} if self._body.includes_usage else {})
        extra_fields = self._started.extra_fields()
        if self._echoes or extra_fields:
            for index in range(len(self._offsets)):
                yield {**fields, "choices": [self._choice(index, "", (), None, True)], **extra_fields}
        replies = []
        async for event in self._rest():
            if isinstance(event, Delta):
                choice = self._choice(event.choice, event.gained.text, event.gained.logprobs, None, False)
            else:
                replies.append(event.candidates[0])
                choice = self._choice(event.choice, "", (), event.candidates[0].finish_reason, False)
            yield {**fields, "choices": [choice]}
        if self._body.includes_usage:
            yield {**self._head, "choices": [], "usage": usage(self._started.prompt_tokens, replies)}

    async def _rest(self) -> AsyncIterator[Delta | Finished]:
        if self._events:
            async for event in self._events.rest():
                yield event
        else:
            for choice in range(self._num_prompts * self._tried):
                yield Finished(choice, [_NOTHING])

    def _choice(
        self, index: int, text: str, tokens: Sequence[TokenLogprob], finish_reason: str | None, is_first: bool
    ) -> Json:
        """A choice, or a streamed part of one. With echo, the prompt leads its first part."""
        echo = self._echoes[index // self._kept] if self._echoes and is_first else None
        logprobs = None
        if self._body.logprobs is not None and echo:
            logprobs = self._logprobs(index, [echo.first_token, *echo.logprobs, *tokens])
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        elif self._body.logprobs is not None:
            logprobs = self._logprobs(index, tokens)
        text = echo.text + text if echo else text
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # Every byte of UTF-8 starts a character, unless its first two bits are 10.
            self._offsets[index] += sum(byte >> 6 != 2 for byte in token.bytes)
        return {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_likeliest(token) for token in tokens],
            "text_offset": offsets,
        }


def _likeliest(token: TokenLogprob) -> dict[str, float]:
    """The likeliest tokens at its place, and the token itself. Of two that are spelt alike, the likelier stays."""
    found: dict[str, float] = {}
    for item in (*token.top_logprobs, token):
        found.setdefault(item.token, item.logprob)
    return found


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int and item >= 0 for item in value)
