"""The user's words that no run has taken yet. They are kept in a file beside the transcript."""

import json
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from minikit.common.files import read_json, write_text
from minikit.common.masks import Masks
from minikit.host.transcript.writer import make_private_folders
from typedefs import Block, SetupError, Task, blocks_of


@dataclass(frozen=True)
class Words:
    """The id becomes that of their line in the transcript, so a crash cannot send them twice."""

    content: list[Block]
    is_prompt: bool  # see `Agent.steer`
    id: str = field(default_factory=lambda: str(uuid.uuid4()))


class Waiting:
    def __init__(self, transcript: Path, secrets: Masks) -> None:
        self.words: list[Words] = []
        self._transcript = transcript
        self._path = transcript.with_name(f"{transcript.name}.waiting")
        self._secrets = secrets
        self.load()

    def load(self) -> None:
        try:
            stored = read_json(self._path)["waiting"] if self._path.exists() else []
            self.words = [Words(**each) for each in stored if not self._is_sent(each["id"])]
        except (KeyError, TypeError, OSError) as error:
            raise SetupError(f"Cannot read the words in {self._path}. Remove it.") from error

    def add(self, task: Task, is_prompt: bool) -> None:
        blocks = blocks_of(task)
        if any(block["type"] == "tool_result" for block in blocks):
            raise SetupError("steer takes text and images. Give results for paused calls to run.")
        if content := [block for block in blocks if block.get("text", "-").strip()]:
            self._store([*self.words, Words(content, is_prompt)])

    def remove(self, words: Words) -> None:
        self.words = [each for each in self.words if each is not words]
        with suppress(SetupError):  # `load` leaves out what the transcript has
            self._store(self.words)

    def take_all(self) -> list[Words]:
        if taken := self.words:
            self._store([])
        return taken

    def _store(self, words: list[Words]) -> None:
        try:
            if words:
                stored = self._secrets.hide([asdict(each) for each in words])
                make_private_folders(self._path.parent)
                write_text(self._path, json.dumps({"waiting": stored}))
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot write {self._path}: {error.strerror}.") from error
        self.words = words

    def _is_sent(self, id: str) -> bool:
        if not self._transcript.exists():
            return False
        with self._transcript.open("rb") as file:
            return any(f'"uuid":"{id}"'.encode() in line for line in file)
