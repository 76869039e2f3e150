"""Reading a request's JSON body, within the server's limits."""

import json
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from knover.serving.errors import APIError, client_disconnected

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request, kind: type[Body], most_bytes: int) -> Body:
    too_large = APIError(413, "request_too_large", f"The body is larger than {most_bytes:,} bytes (max_request_bytes).")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > most_bytes:
                raise too_large
        return kind.model_validate(json.loads(content))
    except ClientDisconnect:
        raise client_disconnected() from None
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        message = f"{param}: {first['msg']}." if param else "The body must be a JSON object."
        raise APIError(400, "invalid_value", message, param) from None
    except (ValueError, RecursionError):
        raise APIError(400, "invalid_json", "The body is not valid JSON.") from None


def check_limit(param: str, value: int, option: str, limit: int) -> None:
    if value > limit:
        raise APIError(400, "limit_exceeded", f"{param}: {value:,} is more than {limit:,} ({option}).", param)
