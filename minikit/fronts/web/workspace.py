"""One user's conversations: finding them, making them, and keeping them within the limits."""

import asyncio
import hashlib
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from mini_agent import Agent, ConversationIndex, is_in_use
from minikit import __version__
from minikit.common.files import read_json, write_text
from minikit.config.settings import load_settings
from minikit.fronts.files import FileIndex
from minikit.fronts.web.conversation import Conversation, Record, expected_state, open_elsewhere
from minikit.fronts.web.errors import Refusal, too_many
from minikit.fronts.web.event_log import EventLog
from minikit.fronts.web.users import Limits, User
from typedefs import Block, Json, SetupError

TITLE_CHARACTERS = 200
FILES_FOUND = 30
FILE_INDEX_SECONDS = 10
LOG_DAYS = 30
TENDING_SECONDS = 0.5
FORGET_SECONDS = 600  # longer than any request goes between finding a conversation and using it

logger = logging.getLogger(__name__)


class Workspace:
    def __init__(self, user: User, limits: Limits) -> None:
        self.user = user
        self.limits = limits
        self.stamp = ""  # until the store is claimed
        self.settings = load_settings(user.folder, user.environ, {})
        self._secrets = self.settings.masks_for_keys()
        project = hashlib.sha256(os.fsencode(user.folder)).hexdigest()[:16]
        self._store = user.data / "conversations" / project
        self._lock = FileLock(self._store / "lock", thread_local=False)
        self._conversations: dict[str, Conversation] = {}
        self._loading = asyncio.Lock()
        self._stored = ConversationIndex(user.folder, self.settings.environ)
        self._listing = asyncio.Lock()  # so that searches do not read the same files side by side
        self._files = FileIndex(user.folder, self.settings.without_keys(user.environ))
        self._files_expire = 0.0
        self._indexing = asyncio.Lock()
        self._tending: dict[str, asyncio.Task[None]] = {}

    # --- The store ---

    def claim_store(self) -> None:
        """Two services that wrote to one log would give one id to two events."""
        try:
            self._store.mkdir(0o700, parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
            self._prune_logs()
            self._make_stamp()
        except Timeout:
            raise SetupError(
                f"Another service is serving {self.user.folder}. End it, or give another --data."
            ) from None
        except OSError as error:
            raise SetupError(
                f"Cannot write in {self._store}: {error.strerror}. Give another --data."
            ) from error

    def _make_stamp(self) -> None:
        """It outlasts a restart, unless the user, folder, store, set-up or version is another."""
        store_id = self._store / "id"
        if not store_id.exists():
            write_text(store_id, uuid.uuid4().hex)
        facts = [self.user.name, store_id.read_bytes(), self.set_up(), __version__]
        self.stamp = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]

    def _prune_logs(self) -> None:
        """A log is made again from its transcript when it is next wanted."""
        oldest = time.time() - LOG_DAYS * 24 * 3600
        for path in self._store.glob("*.events"):
            if path.stat().st_mtime < oldest:
                path.unlink()

    def check_store(self) -> None:
        """It blocks, and raises OSError."""
        with tempfile.TemporaryFile(dir=self._store, buffering=0) as file:
            file.write(b"ready")

    # --- Finding and making conversations ---

    def new_agent(self, choices: Json) -> Agent:
        """Checks the set-up, and blocks. Unattended, so that a missing model is an error."""
        options: Json = {**self.user.options, **choices, "attended": False}
        return Agent(**options)

    def set_up(self) -> Json:
        """What a new conversation would start with, or why none can. It blocks."""
        try:
            state = expected_state(self.new_agent({}), self.user.options)
        except SetupError as error:
            return {"model": None, "permission_mode": None, "problem": str(error)}
        return {"model": state.model, "permission_mode": state.permission_mode, "problem": None}

    async def create(self, choices: Json) -> str:
        def create() -> str:
            state = self.new_agent(choices).state
            record = Record(str(state.transcript_path), choices)
            record.save(self._store / f"{state.conversation}.json")
            return state.conversation

        return await asyncio.to_thread(create)

    async def find(self, id: str) -> Conversation:
        if id not in self._conversations:
            async with self._loading:
                if id not in self._conversations:
                    record, log = await asyncio.to_thread(self._load, id)
                    self._conversations[id] = Conversation(
                        record, log, self.user.options, self._secrets, self.limits.idle_seconds
                    )
        conversation = self._conversations[id]
        conversation.last_asked_for = time.monotonic()
        return conversation

    def _load(self, id: str) -> tuple[Record, EventLog]:
        # The id is only ever compared with those that exist, so it cannot name another path.
        if path := self._records().get(id):
            record = Record(**read_json(path))
        else:
            found = next((info for info in self._stored.find() if info.id == id), None)
            if found is None:
                message = "No conversation has this id. Choose one from the list."
                raise Refusal(404, "not_found", message)
            record = Record(str(found.path))
        return record, EventLog.load(self._store / f"{id}.events")

    def _records(self) -> dict[str, Path]:
        return {path.stem: path for path in self._store.glob("*.json")}

    async def listing(self, query: str) -> list[Json]:
        """The newest first."""
        async with self._listing:
            own = {id for id, conversation in self._conversations.items() if conversation.is_open}
            rows = await asyncio.to_thread(self._stored_rows, own, query)
        for row in rows:
            conversation = self._conversations.get(row["id"])
            if conversation and (conversation.is_open or conversation.is_running):
                row["status"] = conversation.status
        return sorted(rows, key=lambda row: row["modified"], reverse=True)

    def _stored_rows(self, own: set[str], query: str) -> list[Json]:
        rows = {
            id: {"id": id, "title": "", "modified": path.stat().st_mtime, "status": "idle"}
            for id, path in self._records().items()
            if id.startswith(query)
        }
        for info in self._stored.find(query):
            rows[info.id] = {
                "id": info.id,
                "title": " ".join(info.first_prompt[:TITLE_CHARACTERS].split()) or "Untitled",
                "modified": info.modified,
                "status": "elsewhere" if info.id not in own and is_in_use(info.path) else "idle",
            }
        return list(rows.values())

    async def search_files(self, query: str) -> list[str]:
        async with self._indexing:
            if time.monotonic() >= self._files_expire:
                await self._index_files()
                self._files_expire = time.monotonic() + FILE_INDEX_SECONDS
        return await asyncio.to_thread(self._files.search, query, FILES_FOUND)

    async def _index_files(self) -> None:
        if self.user.options.get("confine"):  # a `.git` could name another user's repository
            agent = await asyncio.to_thread(self.new_agent, {})
            await agent.look(self._files.build)
        else:
            await asyncio.to_thread(self._files.build)

    # --- Within the limits ---

    async def send(self, conversation: Conversation, task: list[Block]) -> bool:
        """Start a run, or steer the one under way. Whether it steered."""
        if await conversation.is_elsewhere():
            raise open_elsewhere()
        running = sum(each.is_running for each in self._conversations.values())
        if not conversation.is_running and running >= self.limits.running:
            cure = "Wait for one to finish, interrupt one"
            raise too_many("running conversations", self.limits.running, cure, "--max-running")
        return await conversation.send(task)

    def admit_reader(self) -> None:
        if sum(each.log.readers for each in self._conversations.values()) >= self.limits.streams:
            raise too_many("open streams", self.limits.streams, "Close one", "--max-streams")

    # --- Housekeeping ---

    async def keep_tending(self) -> None:
        """Each conversation has a task of its own, so that a slow one holds up no other."""
        while True:
            await asyncio.sleep(TENDING_SECONDS)
            self._tending = {id: task for id, task in self._tending.items() if not task.done()}
            for id, conversation in list(self._conversations.items()):
                if id in self._tending or conversation.is_running:
                    continue
                if not conversation.is_unused:
                    self._tending[id] = asyncio.create_task(conversation.tend())
                elif time.monotonic() - conversation.last_asked_for > FORGET_SECONDS:
                    del self._conversations[id]

    async def close(self) -> None:
        endings = [conversation.end() for conversation in self._conversations.values()]
        _log_failures(await asyncio.gather(*endings, return_exceptions=True))


def _log_failures(results: Iterable[BaseException | None]) -> None:
    for failure in filter(None, results):
        logger.error("A conversation did not close cleanly.", exc_info=failure)
