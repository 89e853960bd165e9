"""The memory server: Remember, Forget, and a hook that brings the index into a conversation.

`python -m minikit.servers.memory` serves it for the current folder, over stdio.
"""

import asyncio
import hashlib
import json
import os
import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from minikit.common import files
from minikit.common.paths import (
    claude_home,
    common_folder,
    folder_name,
    git_folder,
    repository_root,
)
from minikit.common.secrets import SHORTEST_KEY, secrets_in_variables
from minikit.common.text import escape_reminder_end, valid_unicode
from minikit.prompts import prompt
from minikit.tools.call import Hidden, ToolError
from minikit.tools.schemas import STRING, check, parameters
from typedefs import HIDDEN_KEY, STATE_KEY, Emit, Json, SetupError, Tool, ToolResult

MAX_CHARACTERS = 10_000
SCHEMAS = {
    "Remember": parameters({"name": STRING, "text": STRING}),
    "Forget": parameters({"name": STRING}),
}
LISTING = "memory://list"
SESSION_START = "hook://SessionStart/"
PRE_TOOL_USE = "hook://PreToolUse/"

CREDENTIAL = r"""(?x)
    -----BEGIN [A-Z ]* PRIVATE [ ] KEY
  | \b (?: sk | [sr]k_live | gh[pousr] | github_pat | glpat | xox[a-z] | hf | npm | pypi | gsk )
    [-_] (?= [\w-]* [\dA-Z] ) [\w-]{16}
  | \b (?: AKIA | ASIA ) [A-Z\d]{16} | \b AIza [\w-]{30}
  | \b eyJ [\w-]{8,} \. [\w-]{8,} \.                          # a JSON Web Token
  | :// [^\s/:@]* : (?! [$<{*] ) [^\s/@]+ @                    # a password in an address
  | (?i: \b bearer [ ]+ (?= \S* \d ) [\w.~+/=-]{16} | authorization: [ ]* basic [ ]+ \S{8} )
  | (?i: password | passwd | passphrase | secret | token | (?: api | access | secret ) [-_ ]? key )
    ["'`]? (?: [ ]* [:=] | [ ] is :? ) [ ]* ["'`]?
    (?! [$<{~/.] | \w+ :// | [A-Z\d]+ _ [A-Z\d_]+ \b )         # not a variable, a path or a link
    (?= \S* [A-Za-z] ) (?= \S* [\d!@#%^&+] ) \S{7}
"""
INDEX = "MEMORY.md"
LOCK = ".mini-agent.lock"
LOCK_SECONDS = 30
SUMMARY_CHARACTERS = 150
# As much of the index as Claude Code loads.
MAX_LINES, MAX_BYTES = 200, 25_000

POINTER = r"\s*[-*] +\[.*?\]\((?:\./)?([^/()]+)\.md\)"
FRONT_MATTER = r"(?ms)\A---[ \t]*\n.*?^---[ \t]*$"
TYPE = r"(?m)^\s*type: *(user|feedback|project|reference)\s*$"


def memory_folder(cwd: Path, environ: Mapping[str, str], confined: bool) -> Path:
    """A confined agent could write a `.git` that names another's project, so none is believed."""
    project = cwd.resolve()
    if not confined:  # all of a repository's folders and worktrees share one memory
        project = repository_root(project) or project
        with suppress(OSError, ValueError):
            own = git_folder(project).resolve()
            common = common_folder(own).resolve()
            named_back = (own / (own / "gitdir").read_text().strip()).resolve()
            if own.parent == common / "worktrees" and named_back == project / ".git":
                project = common.parent if common.name == ".git" else common
    return claude_home(environ) / "projects" / folder_name(str(project)) / "memory"


def summary(text: str) -> str:
    line = " ".join(text.strip().partition("\n")[0].split())
    return line if len(line) <= SUMMARY_CHARACTERS else f"{line[: SUMMARY_CHARACTERS - 1]}…"


def loaded_part(text: str, max_lines: int | None = MAX_LINES) -> str:
    lines = "\n".join(text.split("\n")[:max_lines])
    part = lines.encode()[:MAX_BYTES].decode(errors="ignore")
    return text if part == text else f"{part}\n{prompt('memory/cut')}"


class Memories(NamedTuple):
    """On disk as Claude Code keeps them: a Markdown file each, and an index. All of it blocks."""

    folder: Path
    hidden: Hidden  # what the user's rules keep from the model

    def names(self) -> list[str]:
        paths = sorted(self.folder.glob("*.md"))
        return [path.stem for path in paths if path.name != INDEX and self._is_shown(path)]

    def text(self, name: str) -> str:
        """Leaves out the front matter. It is empty if there is no such memory."""
        return re.sub(FRONT_MATTER, "", self._read(self._path(name))).strip()

    def listing(self) -> str:
        """Returns the index, less the lines for files that are deleted or hidden."""
        names = {None, *self.names()}
        lines = self._read(self.folder / INDEX).split("\n")
        return "\n".join(line for line in lines if _target(line) in names).strip()

    def store(self, name: str, text: str) -> None:
        path, about = self._path(name), summary(text)
        with self._changing_index() as lines:
            earlier = re.search(TYPE, self._read(path))
            front_matter = [
                f"name: {json.dumps(name, ensure_ascii=False)}",
                f"description: {json.dumps(about, ensure_ascii=False)}",
                f"metadata:\n  type: {earlier[1] if earlier else 'project'}",
            ]
            if path.is_symlink():
                path.unlink()  # what it leads to is not ours to change
            files.write_text(path, "\n".join(["---", *front_matter, "---", "", text, ""]))
            place = next((i for i, line in enumerate(lines) if _target(line) == name), len(lines))
            lines[place : place + 1] = [f"- [{name}]({name}.md) — {about}"]

    def delete(self, name: str) -> None:
        if name not in (names := self.names()):
            raise ToolError(prompt("memory/unknown", name=name, names=", ".join(names) or "none"))
        with self._changing_index() as lines:
            self._path(name).unlink(missing_ok=True)
            lines[:] = [line for line in lines if _target(line) != name]

    @contextmanager
    def _changing_index(self) -> Iterator[list[str]]:
        """Its lines, to change in place. Meanwhile no other agent of ours writes to the folder."""
        from filelock import FileLock

        path = self.folder / INDEX
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self.folder / LOCK, timeout=LOCK_SECONDS):
            text = files.read_text(path).rstrip() if path.exists() else ""
            lines = text.split("\n") if text else []
            yield lines
            files.write_text(path, "".join(f"{line}\n" for line in lines))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.md"

    def _is_shown(self, path: Path) -> bool:
        return path.is_file() and not self.hidden.covers(path)

    def _read(self, path: Path) -> str:
        with suppress(FileNotFoundError):  # another agent may forget it at any moment
            if self._is_shown(path):
                with path.open("rb") as file:
                    return files.decode(file.read(files.MAX_BYTES), errors="replace")
        return ""


def _target(line: str) -> str | None:
    """The memory that a line of the index points to, if any."""
    found = re.match(POINTER, line)
    return found[1] if found else None


class MemoryServer:
    """It implements `typedefs.Server`."""

    def __init__(
        self, cwd: Path, environ: Mapping[str, str], confined: bool, emit: Emit | None = None
    ) -> None:
        self._folder = memory_folder(cwd, environ, confined)
        self._is_confined = confined
        self._secrets = [
            value
            for value in secrets_in_variables(environ)
            if len(value) >= SHORTEST_KEY and not os.path.isabs(value)
        ]
        self.readable = [] if confined else [self._folder]

    async def list_tools(self) -> list[Tool]:
        return [
            Tool(name, prompt(f"memory/{name}"), schema, subject="name", asks=True)
            for name, schema in SCHEMAS.items()
        ]

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        try:
            return ToolResult.of(await asyncio.to_thread(self._call, name, arguments, meta))
        except (ToolError, SetupError, OSError) as error:
            return ToolResult.error(valid_unicode(str(error)))

    async def list_resources(self) -> list[str]:
        return [
            LISTING,
            f"{SESSION_START}{{input}}",
            f"{PRE_TOOL_USE}{{input}}#Remember",
            *(f"preview://{tool}/{{input}}" for tool in SCHEMAS),
        ]

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        return [valid_unicode(await asyncio.to_thread(self._read, uri, meta))]

    def _memories(self, meta: Json) -> Memories:
        return Memories(self._folder, Hidden(meta.get(HIDDEN_KEY) or ()))

    def _checked(self, tool: str, arguments: Json) -> tuple[str, str]:
        """The memory's name, and its text if the tool takes one."""
        if tool not in SCHEMAS:
            raise ToolError(f"Unknown tool {tool}. The tools are: {', '.join(SCHEMAS)}.")
        arguments = check(arguments, SCHEMAS[tool])
        # The name must be a file's in the folder, and not the index's on any file system.
        name = arguments["name"].strip().removesuffix(".md").replace(" ", "-")
        if not re.fullmatch(r"\w[\w.-]{0,59}", name) or name.casefold() == "memory":
            raise ToolError(prompt("memory/bad_name"))
        if tool == "Forget":
            return name, ""
        text = valid_unicode(arguments["text"]).strip()
        if not 0 < len(text) <= MAX_CHARACTERS:
            raise ToolError(prompt("memory/bad_text", limit=MAX_CHARACTERS))
        whole = f"{name}: {text}"
        if re.search(CREDENTIAL, whole) or any(secret in whole for secret in self._secrets):
            raise ToolError(prompt("memory/credential"))
        return name, text

    def _call(self, tool: str, arguments: Json, meta: Json) -> str:
        name, text = self._checked(tool, arguments)
        memories = self._memories(meta)
        if tool == "Forget":
            memories.delete(name)
            return prompt("memory/forgotten", name=name)
        memories.store(name, text)
        reply, index = prompt("memory/remembered", name=name), memories.listing()
        return reply if loaded_part(index) == index else f"{reply} {prompt('memory/index_full')}"

    def _read(self, uri: str, meta: Json) -> str:
        memories = self._memories(meta)
        if uri == LISTING:
            summaries = {name: summary(memories.text(name)) for name in memories.names()}
            return json.dumps({"folder": str(self._folder), "memories": summaries})
        prefix, _, quoted = uri.rpartition("/")
        if f"{prefix}/" == SESSION_START:
            source = json.loads(unquote(quoted)).get("source")
            return json.dumps(self._session_start(memories, source, meta.get(STATE_KEY) or {}))
        if f"{prefix}/" == PRE_TOOL_USE:
            return json.dumps(self._pre_tool_use(json.loads(unquote(quoted))))
        if (tool := prefix.removeprefix("preview://")) in SCHEMAS:
            return self._preview(memories, tool, json.loads(unquote(quoted)))
        raise ValueError(f"Unknown resource: {uri[:100]}")

    def _session_start(self, memories: Memories, source: str, state: Json) -> Json:
        """A resumed conversation gets the index again only if it has changed."""
        if not (index := loaded_part(memories.listing())):
            return {}
        where = prompt("memory/in_files", folder=self._folder)
        if self._is_confined:
            texts = "\n\n".join(f"{name}.md:\n{memories.text(name)}" for name in memories.names())
            where, index = prompt("memory/in_full"), f"{index}\n\n{loaded_part(texts, None)}"
        note = valid_unicode(prompt("memory/index", where=where, index=escape_reminder_end(index)))
        digest = hashlib.sha256(note.encode()).hexdigest()[:16]
        if source != "compact" and state.get("shown") == digest:
            return {}
        output = {"hookEventName": "SessionStart", "additionalContext": note}
        return {"hookSpecificOutput": output, STATE_KEY: {"shown": digest}}

    def _pre_tool_use(self, event: Json) -> Json:
        """Spares the user a question about a call that would be refused anyway."""
        try:
            if event.get("tool_name") == "Remember":
                self._checked("Remember", event.get("tool_input") or {})
        except ToolError as error:
            denial = {"permissionDecision": "deny", "permissionDecisionReason": str(error)}
            return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **denial}}
        return {}

    def _preview(self, memories: Memories, tool: str, arguments: Json) -> str:
        try:
            name, text = self._checked(tool, arguments)
        except ToolError:
            return ""
        earlier = memories.text(name)
        if tool == "Forget":
            return f"Forget {name}:\n{earlier}"
        replaced = f"\n\nIt replaces:\n{earlier}" if earlier else ""
        return f"Remember for later conversations, as {name}:\n{text}{replaced}"


make_server = MemoryServer

if __name__ == "__main__":
    from minikit.tools.stdio import serve

    # The SDK reads stdin in a thread, which KeyboardInterrupt would wait for. Writes are atomic.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(serve(MemoryServer(Path.cwd(), os.environ, confined=False), "memory"))
