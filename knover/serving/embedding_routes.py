"""OpenAI's embeddings."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from knover.common.errors import counted, some_of
from knover.common.steps import Steps
from knover.config.options import Options
from knover.retrieval.base import Embedded, TextKind, Vectors, unit_vectors
from knover.serving.errors import APIError
from knover.serving.event_stream import compute
from knover.serving.openai_requests import OpenAIRequest
from knover.serving.openai_responses import Json, json_response
from knover.serving.options import ServerOptions
from knover.serving.request_body import check_limit, read_body
from knover.serving.scheduler import Scheduler
from knover.tasks.generation.task import DialogGeneration

_MOST_TEXTS = 2048
"""OpenAI's limit."""


class EmbeddingRequest(OpenAIRequest):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
    # Not OpenAI's. Some encoders put a different prompt in front of each kind of text.
    input_type: TextKind | None = None

    def texts(self) -> list[str]:
        texts = self.input if isinstance(self.input, list) else [self.input]
        if any(isinstance(item, int | list) for item in texts):
            message = (
                "input: expected texts, found token ids, which would be those of another model's tokenizer. "
                "In LangChain, set check_embedding_ctx_length=False."
            )
            raise APIError(400, "invalid_value", message, "input")
        if not texts or not all(isinstance(text, str) and text for text in texts):
            raise APIError(400, "invalid_value", "input: expected a text or a list of texts, and none empty.", "input")
        check_limit("input", len(texts), "texts", _MOST_TEXTS)
        return texts


@dataclass(frozen=True)
class Embed:
    texts: Sequence[str]
    kind: TextKind
    step_tokens: int

    def run(self, task: DialogGeneration) -> Steps[Embedded]:
        assert task.encoder
        return task.encoder.embed_in_steps(self.texts, self.kind, self.step_tokens)


def embedding_routes(scheduler: Scheduler, options: Options) -> APIRouter:
    router, server, encoder = APIRouter(), options.of(ServerOptions), scheduler.task.encoder

    @router.post("/embeddings")
    async def embed(request: Request) -> Response:
        body = await read_body(request, EmbeddingRequest, server.max_request_bytes)
        body.check_other_fields()
        if encoder is None:
            message = "This server has no encoder. Set embedding_model, such as sentence-transformers/all-MiniLM-L6-v2."
            raise APIError(400, "model_not_found", message, "model")
        work = Embed(body.texts(), body.input_type or "text", scheduler.max_batch_tokens)
        vectors, num_tokens, cut = await compute(scheduler, request, work, lambda result: result.num_tokens)
        if body.dimensions and body.dimensions != vectors.shape[1]:
            check_limit("dimensions", body.dimensions, "the size of the encoder's vectors", vectors.shape[1])
            vectors = unit_vectors(vectors[:, : body.dimensions])
        answer: Json = {
            "object": "list",
            "data": _items(vectors, as_base64=body.encoding_format == "base64"),
            "model": server.bot_name,
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        }
        if cut:
            answer["notes"] = [
                f"The encoder reads {encoder.max_tokens:,} tokens, and saw only the start of "
                f"{counted(len(cut), 'text')}: at index {some_of(map(str, cut))}."
            ]
        return await json_response(answer)

    return router


def _items(vectors: Vectors, as_base64: bool) -> list[Json]:
    items = []
    for index, vector in enumerate(vectors):
        values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        items.append({"object": "embedding", "index": index, "embedding": values})
    return items
