"""The bodies of requests and responses, which /openapi.json describes."""

from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from minikit.config.settings import PERMISSION_MODES
from minikit.fronts.web.conversation import Status
from minikit.fronts.web.users import Limits
from typedefs import EFFORTS, Answer, Json

Words = Annotated[str, Field(pattern=r"\S")]
Mode = Literal[*PERMISSION_MODES]  # type: ignore[valid-type]
Effort = Literal[*EFFORTS]  # type: ignore[valid-type]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Choices(Body):
    model: Annotated[str, Field(pattern=r"^[!-~]+$", max_length=300)] | None = None
    effort: Effort | None = None
    permission_mode: Mode | None = None
    mode: Mode | None = Field(None, description="Short for permission_mode.")

    def given(self) -> Json:
        mode = self.permission_mode or self.mode
        named = {"model": self.model, "effort": self.effort, "permission_mode": mode}
        return {name: value for name, value in named.items() if value}


class Text(Body):
    text: Words


class Seen(Body):
    seen: int | None = Field(
        None, description="The id of the last event seen. If another turn has come since, 409."
    )


class Entry(Text, Seen):
    pasted: bool = Field(False, description="Several lines that begin with a paste are a prompt.")


class TextBlock(Text):
    type: Literal["text"]


class ImageSource(Body):
    type: Literal["base64"]
    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp"]
    data: Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]+={0,2}$")]


class ImageBlock(Body):
    type: Literal["image"]
    source: ImageSource


Blocks = Annotated[list[TextBlock | ImageBlock], Field(min_length=1)]


class WithBlocks(Body):
    content: Blocks


class AnswerBody(Body):
    question_id: str
    approved: bool
    feedback: str | None = None
    always: bool = False

    def answer(self) -> Answer:
        return Answer(self.approved, self.feedback or "", self.always)


class Focus(Body):
    focus: str = ""


class Created(BaseModel):
    id: str


class Accepted(BaseModel):
    steered: bool = Field(description="Whether it joined a run that was under way.")


class Withdrawn(BaseModel):
    content: list[TextBlock | ImageBlock]


class Row(Created):
    title: str
    modified: float = Field(description="In seconds since 1970.")
    status: Status


class Listing(BaseModel):
    conversations: list[Row]


class Diff(BaseModel):
    diff: str


class MenuEntry(BaseModel):
    name: str
    hint: str
    description: str
    completions: list[str]


class Menu(BaseModel):
    commands: list[MenuEntry]


class Shown(BaseModel):
    kind: Literal["text", "verbatim", "rows", "diff"]
    text: str = ""
    style: str = ""
    rows: list[tuple[str, str]] = []
    diff: str = ""


class CommandResult(BaseModel):
    output: list[Shown]
    conversation: str = Field(description="The one to show next. /clear gives a new one.")


class Files(BaseModel):
    files: list[str]


class Info(BaseModel):
    user: str
    folder: str
    version: str
    stamp: str = Field(description="Send it as Mini-Agent-Stamp to get 409 once it has changed.")
    model: str | None
    problem: str | None = Field(description="What must be set up before a conversation can begin.")
    permission_mode: str | None
    modes: list[str]
    limits: Limits


def described(shape: Any) -> dict[int | str, Json]:
    """For a route's `responses`. It describes the body, and does not convert it."""
    return {200: {"model": shape}}


def served_as(media_type: str) -> Json:
    """The keywords of a route whose body is not JSON."""
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}
