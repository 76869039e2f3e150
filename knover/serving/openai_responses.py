"""What the answers of OpenAI's routes share: their head, usage, errors and server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from knover.decoding.ranking import Candidate
from knover.serving.errors import APIError

Json = dict[str, Any]

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# The second stops nginx from holding the events back.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def error_body(error: APIError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def head(id_prefix: str, model: str) -> Json:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}


def usage(prompt_tokens: int, replies: Iterable[Candidate]) -> Json:
    written = sum(len(reply.token_ids) for reply in replies)
    return {"prompt_tokens": prompt_tokens, "completion_tokens": written, "total_tokens": prompt_tokens + written}


async def json_response(content: Json) -> Response:
    """As ASCII, since it may quote half a character from the request.

    Choices and vectors are written one by one. All at once, a large answer would hold up every other request.
    """
    fields = []
    for name, value in content.items():
        if isinstance(value, list):
            items = []
            for item in value:
                items.append(json.dumps(item))
                await asyncio.sleep(0)
            fields.append(f"{json.dumps(name)}: [{', '.join(items)}]")
        else:
            fields.append(f"{json.dumps(name)}: {json.dumps(value)}")
    return Response("{" + ", ".join(fields) + "}", media_type="application/json")


def event_response(chunks: AsyncIterator[Json]) -> Response:
    """Once a stream has begun its status is sent, so an error becomes its last event."""

    async def events() -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield f"data: {json.dumps(chunk)}\n\n"
        except APIError as error:
            yield f"data: {json.dumps(error_body(error))}\n\n"
        else:
            yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", headers=_STREAM_HEADERS)
