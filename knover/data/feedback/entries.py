"""The lines of a feedback file. docs/chat-page.md describes them for users."""

from datetime import datetime, timezone
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, TypeAdapter, ValidationError

from knover.common.errors import excerpt
from knover.data.dialogue import RowError
from knover.data.feedback import VERSION_KEY
from knover.data.message import USER

VERSION = 1


def _without_half_characters(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes. The model is given "?" for it too."""
    return text.encode(errors="replace").decode()


Text = Annotated[str, AfterValidator(_without_half_characters)]
Id = Annotated[str, Field(min_length=1, max_length=100)]
Choice = Literal["a", "b", "tie", "both_bad"]


class Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Text


def _ends_with_the_user(turns: list[Turn]) -> list[Turn]:
    if not turns or turns[-1].role != USER or not turns[-1].content.strip():
        raise ValueError("the last message must be the user's, and not empty")
    return turns


Prompt = Annotated[list[Turn], AfterValidator(_ends_with_the_user)]


class Reply(BaseModel):
    content: Text
    reasoning_content: Text = ""
    model: str | None = None
    """The model that wrote it. None: a person did."""
    is_unfinished: bool = False
    """It was stopped, or reached the length limit."""


class _Entry(BaseModel):
    feedback_version: int = VERSION
    kind: str
    id: Id
    """Of the reply or the comparison. Among the lines with one id, only the newest counts."""
    conversation_id: Id
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(timezone.utc))
    prompt: Prompt
    knowledge: list[Text] = []
    """The persona and the passages that the model was given."""


class Rating(_Entry):
    kind: Literal["rating"] = "rating"
    reply: Reply
    label: bool | None
    """Thumbs up or down. None takes back an earlier rating or correction."""


class Correction(_Entry):
    kind: Literal["correction"] = "correction"
    reply: Reply
    better: Reply


class Vote(_Entry):
    kind: Literal["vote"] = "vote"
    a: Reply
    b: Reply
    partner: Literal["a", "b"]
    """Which of the two replies partner_init_params wrote."""
    choice: Choice


Entry = Rating | Correction | Vote
_ENTRY: TypeAdapter[Entry] = TypeAdapter(Annotated[Entry, Field(discriminator="kind")])


def parse_entry(record: dict[str, Any]) -> Entry:
    """Raises RowError."""
    if str(record[VERSION_KEY]).removesuffix(".0") != str(VERSION):  # pandas makes floats of a column with gaps
        found = excerpt(str(record[VERSION_KEY]))
        raise RowError(f"expected {VERSION_KEY} {VERSION}, found {found}. If a newer knover wrote it, upgrade.")
    if "time" not in record:  # the default is for new entries, and would make this line the newest
        raise RowError('expected a "time" in a feedback line, found none.')
    try:
        return _ENTRY.validate_python(record)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"][1:])) or "kind"  # the first part is the kind
        raise RowError(f'expected a feedback line, found a fault in "{field}": {first["msg"]}.') from None
