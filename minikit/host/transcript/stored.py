"""Where Claude Code keeps transcripts, and which ones a folder has."""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from minikit.common.paths import claude_home, folder_name, handover_offer
from minikit.common.text import without_surrogates
from minikit.config.settings import Settings
from minikit.host.transcript.messages import content_of, is_prompt, lines_in, parse_line, typed_text
from minikit.host.transcript.writer import NAME_BYTES, Transcript, is_uuid
from typedefs import Serialisable, SetupError, record, text_of

HANDOVER_SECONDS = 5
MAX_REPAIRS_SHOWN = 10
LISTING_LINES = 1000  # how far into a file to look for its first prompt


@record
class ConversationInfo(Serialisable):
    id: str
    path: Path
    modified: float  # in seconds since 1970
    first_prompt: str
    name: str = ""


def sessions_folder(cwd: Path, environ: Mapping[str, str]) -> Path:
    return claude_home(environ) / "projects" / folder_name(str(cwd))


def _folder_of(settings: Settings) -> Path:
    if settings.transcript_folder:
        return settings.cwd / settings.transcript_folder
    return sessions_folder(settings.cwd, settings.environ)


def named_transcript(settings: Settings) -> Path | None:
    """The one that --resume or -c stands for, or that --session-id is to begin."""
    resumes = settings.resume or settings.continue_
    if settings.session_id and resumes and not settings.fork_session:
        raise SetupError("With --resume or -c, --session-id names a copy. Add --fork-session.")
    if settings.resume and settings.confine and os.path.isabs(settings.resume):
        return Path(settings.resume)  # the caller's own choice
    if settings.resume:
        return find_transcript(settings.resume, settings)
    if settings.continue_:
        for newest in ConversationIndex(settings.cwd, folder=_folder_of(settings)).find():
            return newest.path
        raise SetupError("This folder has no conversation to continue. Start one first.")
    if settings.fork_session:
        raise SetupError("--fork-session copies a conversation. Name one with --resume or -c.")
    return _path_of_new_id(settings.session_id, settings) if settings.session_id else None


def path_to_write(source: Path | None, settings: Settings) -> Path:
    if source and not settings.fork_session:
        return source
    if source and settings.session_id:
        return _path_of_new_id(settings.session_id, settings)
    return _folder_of(settings) / f"{uuid.uuid4()}.jsonl"


def _path_of_new_id(id: str, settings: Settings) -> Path:
    if not is_uuid(id):
        raise SetupError(f"--session-id takes a UUID, such as {uuid.uuid4()}, not {id[:80]!r}.")
    path = _folder_of(settings) / f"{id.lower()}.jsonl"
    if any(path.parent.parent.glob(f"*/{path.name}")):
        raise SetupError(f"The id {id} is already in use. To continue it, give it to --resume.")
    return path


def load(transcript: Transcript, source: Path) -> list[str]:
    """Resume or fork. Returns what the user should be told."""
    is_stored_by_id = is_uuid(source.stem) and source.parent.parent.name == "projects"
    if source != transcript.path:
        repairs = transcript.fork(source)
    elif is_stored_by_id and not source.exists():
        return []  # --session-id named it, so there is nothing to load
    else:
        _ask_holder_for(source)
        repairs = transcript.resume()
    shown, rest = repairs[:MAX_REPAIRS_SHOWN], repairs[MAX_REPAIRS_SHOWN:]
    return [*shown, f"... and {len(rest)} more repairs."] if rest else shown


def _ask_holder_for(transcript: Path) -> None:
    """The service keeps an idle agent open, and closes it when asked."""
    with suppress(OSError):  # there is usually no offer
        handover_offer(transcript).unlink()
        deadline = time.monotonic() + HANDOVER_SECONDS
        while is_in_use(transcript) and time.monotonic() < deadline:
            time.sleep(0.05)


def find_transcript(name: str, settings: Settings) -> Path:
    """The transcript with that path, id or name. Only a .jsonl path may be missing."""
    folder = _folder_of(settings)
    if name.strip() and not (is_uuid(name) or name.endswith(".jsonl")):
        found = ConversationIndex(settings.cwd, folder=folder).find()
        named = [each for each in found if each.name.casefold().split() == name.casefold().split()]
        if named[1:]:
            ids = ", ".join(each.id for each in named)
            raise SetupError(f"Several conversations are named {name!r}. Give an id: {ids}.")
        if named:
            return named[0].path
    if settings.confine:
        return _own_transcript(name, folder, settings.cwd)
    path = settings.path(name)
    if path.suffix == ".jsonl" or os.path.isfile(path):
        return path
    if is_uuid(name):
        files = (f"{name}.jsonl", f"{name.lower()}.jsonl")
        elsewhere = (path for file in files for path in folder.parent.glob(f"*/{file}"))
        for path in (folder / files[0], *elsewhere):
            if path.is_file():
                return path
    raise SetupError(
        f"No conversation has the id or name {name[:80]!r}. "
        "Give --resume a .jsonl path, or nothing for a list."
    )


def _own_transcript(name: str, folder: Path, cwd: Path) -> Path:
    path = folder / (f"{name.lower()}.jsonl" if is_uuid(name) else name)
    if path.parent == folder and is_uuid(path.stem):
        with suppress(OSError):
            recorded = next((line["cwd"] for line in lines_in(path) if line.get("cwd")), None)
            if not _is_other_project(recorded, cwd):
                return path
    raise SetupError(f"This project has no conversation {name[:80]!r}.")


def list_conversations(
    cwd: str | Path = ".", *, limit: int | None = None, environ: Mapping[str, str] = os.environ
) -> list[ConversationInfo]:
    """A project's conversations, the newest first. It reads only the ends of each."""
    return list(islice(ConversationIndex(cwd, environ=environ).find(), limit))


class _Indexed:
    """One version of a transcript. Each fact is read when it is first wanted."""

    def __init__(self, path: Path, project: Path) -> None:
        self._path = path
        self._project = project

    @cached_property
    def first_prompt(self) -> str | None:
        """It is empty if no prompt has words, and None if this is not the project's."""
        found = None
        with suppress(OSError):
            for line in islice(lines_in(self._path), LISTING_LINES):
                if _is_other_project(line.get("cwd"), self._project):
                    return None
                if "message" in line and not line.get("isSidechain"):
                    found = ""
                    if is_prompt(line) and typed_text(line).strip():
                        return typed_text(line)
        return found

    @cached_property
    def name(self) -> str:
        with suppress(OSError), self._path.open("rb") as file:
            head = file.read(NAME_BYTES)
            file.seek(max(file.seek(0, os.SEEK_END) - NAME_BYTES, 0))
            for raw in reversed([*head.splitlines(), *file.read().splitlines()]):
                line = parse_line(raw) if b'"custom-title"' in raw else None
                if line and line["type"] == "custom-title":
                    return str(line.get("customTitle") or "")
        return ""

    @cached_property
    def words(self) -> str:
        """Each word of its name, prompts and replies, once."""
        words = set(self.name.split())
        with suppress(OSError):
            for line in lines_in(self._path):
                if is_prompt(line):
                    words.update(typed_text(line).split())
                elif line["type"] == "assistant":
                    words.update(text_of(content_of(line)).split())
        return " ".join(words).casefold()


class ConversationIndex:
    """A project's conversations. A transcript is read again only when it has changed."""

    def __init__(
        self, cwd: str | Path, environ: Mapping[str, str] = os.environ, folder: Path | None = None
    ) -> None:
        self._project = Path(cwd).resolve()
        self._folder = folder or sessions_folder(self._project, environ)
        self._known: dict[tuple[float, Path, int], _Indexed] = {}  # by time, path and size

    def find(self, query: str = "") -> Iterator[ConversationInfo]:
        """Those with all of these words, or whose id begins so, the newest first. It blocks."""
        query, entries = query.strip().casefold(), {}
        for path in self._folder.glob("*.jsonl"):
            if is_uuid(path.stem) and path.is_file():
                status = path.stat()
                version = (status.st_mtime, path, status.st_size)
                entries[version] = self._known.get(version) or _Indexed(path, self._project)
        self._known = entries
        for (modified, path, _), entry in sorted(entries.items(), reverse=True):
            if entry.first_prompt is None:
                continue
            if path.stem.startswith(query) or all(word in entry.words for word in query.split()):
                yield ConversationInfo(path.stem, path, modified, entry.first_prompt, entry.name)


def is_in_use(transcript: Path) -> bool:
    """Whether an agent has it open, in this process or another."""
    try:
        with transcript.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that is just starting would keep it
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def is_in_plan_mode(path: Path) -> bool:
    """Whether the conversation was left in plan mode. It blocks, and takes no lock."""
    from minikit.host.transcript.branches import read_branch

    lines = read_branch(path).lines() if path.is_file() else ()
    modes = [line["permissionMode"] for line in lines if "permissionMode" in line]
    return modes[-1:] == ["plan"]


def _is_other_project(recorded: object, cwd: Path) -> bool:
    """Projects such as `a-b` and `a/b` share one folder of transcripts.

    A transcript whose project has another folder was put here on purpose, and so belongs here.
    """
    if not isinstance(recorded, str) or folder_name(recorded) != folder_name(str(cwd)):
        return False
    with suppress(OSError, ValueError):
        if cwd.samefile(recorded):
            return False
    return bool(without_surrogates(recorded) != without_surrogates(str(cwd)))
