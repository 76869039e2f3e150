"""Reading a request's JSON body, within the server's limits."""

import json
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from knover.serving.errors import APIError, client_disconnected

Body = TypeVar("Body", bound=BaseModel)

_MAX_DEPTH = 64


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
        parsed = json.loads(content)
        _check_depth(parsed)
        return kind.model_validate(parsed)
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


def _check_depth(body: object) -> None:
    """Schemas and templates are handled by recursion, which a deep body could exhaust."""
    level = [body]
    for _ in range(_MAX_DEPTH + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        level = [item for container in containers for item in container]
    if level:
        raise APIError(400, "invalid_json", f"The body is nested more than {_MAX_DEPTH} levels deep.")
