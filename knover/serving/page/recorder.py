"""What the routes that store feedback share."""

import asyncio
import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel

from knover.common.writing import explaining_write_errors
from knover.data.dialogue import knowledge_text
from knover.data.feedback.entries import Entry, Turn
from knover.data.feedback.log import FeedbackLog
from knover.data.live import persona_items
from knover.serving.errors import APIError
from knover.serving.request_body import read_body
from knover.tasks.generation.task import DialogGeneration

logger = logging.getLogger(__name__)

Body = TypeVar("Body", bound=BaseModel)


class Recorder:
    """Appends to feedback_file. Making one creates the file, so a place that cannot be written stops the start."""

    def __init__(self, path: Path) -> None:
        self._log = FeedbackLog(path)
        with explaining_write_errors(path):
            self._log.create()
        logger.info(f"The page's feedback is appended to {path}.")

    async def record(self, entry: Entry) -> None:
        try:
            await asyncio.to_thread(self._log.append, entry)  # it may wait for a lock, and waits for the disk
        except OSError as error:
            reason = error.strerror or "an error of the file system"
            logger.error(f"Cannot write {self._log.path}: {reason}. Feedback is refused until that is mended.")
            raise APIError(
                507, "feedback_not_stored", f"The server cannot write its feedback_file: {reason}."
            ) from None


class Author:
    """A served model, as feedback describes it and its input."""

    def __init__(self, task: DialogGeneration) -> None:
        assert task.checkpoint
        options = task.options
        # A path such as output/latest holds other weights from day to day, whose votes must not be added up.
        self.checksum = hashlib.sha256(" ".join(task.checkpoint.fingerprint()).encode()).hexdigest()[:8]
        self.name = f"{options.model.init_params or task.checkpoint}@{self.checksum}"
        self._system_prompt = "" if options.why_unused("system_prompt") else options.records.system_prompt
        self._persona = [item.content for item in persona_items(options.records.persona) or ()]

    def prompt(self, turns: Sequence[Turn]) -> list[Turn]:
        """With the server's system prompt, where the model was given that."""
        if not self._system_prompt or turns[0].role == "system":
            return list(turns)
        return [Turn(role="system", content=self._system_prompt), *turns]

    def knowledge(self, sources: Sequence[Mapping[str, Any]]) -> list[str]:
        return self._persona + [knowledge_text(source["title"], source["text"]) for source in sources]


async def read_json(request: Request, kind: type[Body], most_bytes: int) -> Body:
    """A browser lets another site's page send plain text unasked, but not JSON. So that page cannot add feedback."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise APIError(415, "unsupported_media_type", "Send the body with Content-Type: application/json.")
    return await read_body(request, kind, most_bytes)
