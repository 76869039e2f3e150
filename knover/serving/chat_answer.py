"""A chat completion in OpenAI's shape: whole, or as a stream of chunks."""

import secrets
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any

from knover.decoding.draft import CallDelta, ReplyDelta
from knover.decoding.token_logprobs import TokenLogprob
from knover.serving.event_stream import EventStream
from knover.serving.events import Delta, Finished, Started
from knover.serving.openai_responses import Json, head, usage

if TYPE_CHECKING:
    from knover.serving.chat_routes import ChatRequest


class ChatAnswer:
    def __init__(self, body: "ChatRequest", model: str, started: Started, events: EventStream) -> None:
        self._body = body
        self._started = started
        self._events = events
        self._head = head("chatcmpl", model)

    async def whole(self) -> Json:
        finished = [event async for event in self._events.rest() if isinstance(event, Finished)]
        choices = [self._choice(event) for event in sorted(finished, key=lambda event: event.choice)]
        answer = {**self._head, "object": "chat.completion", "choices": choices, "usage": self._usage(finished)}
        return answer | self._started.extra_fields()

    async def chunks(self) -> AsyncIterator[Json]:
        for choice in range(self._body.n or 1):
            yield self._chunk(choice, {"role": "assistant", "content": ""}) | self._started.extra_fields()
        finished = []
        async for event in self._events.rest():
            if isinstance(event, Delta):
                logprobs = self._logprobs(event.gained.logprobs) if event.gained.logprobs else None
                yield self._chunk(event.choice, self._delta(event.gained), logprobs=logprobs)
            else:
                finished.append(event)
                yield self._chunk(event.choice, {}, **self._ending(event))
        if self._body.includes_usage:
            yield {**self._head, "object": "chat.completion.chunk", "choices": [], "usage": self._usage(finished)}

    def _choice(self, event: Finished) -> Json:
        reply = event.candidates[0]
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["content"] = reply.text or None
            functions = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
            if self._body.uses_functions:
                message["function_call"] = functions[0]
            else:
                message["tool_calls"] = [_new_call(function) for function in functions]
        logprobs = self._logprobs(reply.logprobs) if reply.logprobs or self._body.logprobs else None
        return {"index": event.choice, "message": message, "logprobs": logprobs, **self._ending(event)}

    def _chunk(self, choice: int, delta: Json, **fields: Any) -> Json:
        choices = [{"index": choice, "delta": delta, "logprobs": None, "finish_reason": None, **fields}]
        chunk: Json = {**self._head, "object": "chat.completion.chunk", "choices": choices}
        if self._body.includes_usage:
            chunk["usage"] = None
        return chunk

    def _delta(self, gained: ReplyDelta) -> Json:
        delta: Json = {}
        if gained.reasoning:
            delta["reasoning_content"] = gained.reasoning
        if gained.text:
            delta["content"] = gained.text
        if gained.tool_calls and self._body.uses_functions:
            delta["function_call"] = _call_delta(gained.tool_calls[0])["function"]
        elif gained.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in gained.tool_calls]
        return delta

    def _ending(self, event: Finished) -> Json:
        ending: Json = {"finish_reason": event.candidates[0].finish_reason}
        if ending["finish_reason"] == "tool_calls" and self._body.uses_functions:
            ending["finish_reason"] = "function_call"
        if self._body.candidates:
            ending["candidates"] = [candidate.to_json() for candidate in event.candidates]
        return ending

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        return {"content": [token.to_json() for token in tokens], "refusal": None}

    def _usage(self, finished: Sequence[Finished]) -> Json:
        return usage(self._started.prompt_tokens, (event.candidates[0] for event in finished))


def _new_call(function: Json) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _call_delta(call: CallDelta) -> Json:
    if call.name:
        return {"index": call.position, **_new_call({"name": call.name, "arguments": call.arguments})}
    return {"index": call.position, "function": {"arguments": call.arguments}}
