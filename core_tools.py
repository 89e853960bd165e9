#!/usr/bin/env python3
"""The built-in MCP server: the agent's tools, its reminders and its system prompt.

The agent calls `CoreTools` in process. Run as a program, this serves the same object over stdio.
"""

import asyncio
import json
import os
import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from minikit import __version__
from minikit.common.boundary import UNBOUNDED, Boundary
from minikit.common.text import valid_unicode
from minikit.tools import context, planning, shell, web
from minikit.tools.call import Call, Hidden, Memory, Workspace
from minikit.tools.files import edit, read
from minikit.tools.project import agents, definitions, skills, sources
from minikit.tools.project.instructions import report
from minikit.tools.schemas import (
    AGENT_CALLBACK,
    BASH_CALLBACK,
    PLAN_CALLBACK,
    QUESTION_CALLBACK,
    Entry,
)
from minikit.tools.search import grep, listing
from typedefs import HIDDEN_KEY, STATE_KEY, Json, Tool, ToolResult

# Each tool's description is in minikit/prompts/tools.md. Task and Skill are not here,
# because they depend on the project's files.
TOOLS = (
    Entry("Read", read.read, read.READ, "read", "file_path", read_only=True),
    Entry("Write", edit.write, edit.WRITE, "edit", "file_path"),
    Entry("Edit", edit.edit, edit.EDIT, "edit", "file_path"),
    Entry("MultiEdit", edit.multi_edit, edit.MULTI_EDIT, "edit", "file_path"),
    Entry("Glob", listing.glob, listing.GLOB, "search", "pattern", read_only=True),
    Entry("Grep", grep.grep, grep.GREP, "search", "pattern", read_only=True),
    Entry("LS", listing.ls, listing.LS, "read", "path", read_only=True),
    Entry("Bash", shell.bash, shell.BASH, "execute", "command", callback=BASH_CALLBACK),
    Entry(
        "BashOutput",
        shell.bash_output,
        shell.BASH_OUTPUT,
        "other",
        "bash_id",
        read_only=True,
        callback=BASH_CALLBACK,
    ),
    Entry(
        "KillShell", shell.kill_shell, shell.KILL_SHELL, "other", "shell_id", callback=BASH_CALLBACK
    ),
    Entry("TodoWrite", planning.todo_write, planning.TODO_WRITE, "think", read_only=True),
    Entry(
        "ExitPlanMode",
        planning.exit_plan,
        planning.EXIT_PLAN,
        "think",
        read_only=True,
        callback=PLAN_CALLBACK,
    ),
    Entry(
        "AskUserQuestion",
        planning.ask_user,
        planning.ASK_USER,
        "think",
        read_only=True,
        callback=QUESTION_CALLBACK,
    ),
    Entry(
        "WebFetch",
        web.web_fetch,
        web.WEB_FETCH,
        "fetch",
        "url",
        read_only=True,
        callback=AGENT_CALLBACK,
    ),
    Entry(
        "WebSearch",
        web.web_search,
        web.WEB_SEARCH,
        "search",
        "query",
        read_only=True,
        callback=AGENT_CALLBACK,
    ),
)

# A window no larger than this gets only these tools, with only these optional parameters.
COMPACT_WINDOW = 16_384
COMPACT_TOOLS = {"Read": ("offset",), "Write": (), "Edit": (), "Bash": ()}

HOOKS = {
    "hook://UserPromptSubmit/": context.user_prompt_submit,
    "hook://SessionStart/": context.session_start,
    "hook://PostToolUse/": context.post_tool_use,
}
HOOKED_TOOLS = {"hook://PostToolUse/": "#Read,Write,Edit,MultiEdit"}  # other calls cost nothing
SETUP_REPORT = "setup://report"
SYSTEM_PROMPT = "system-prompt://main"
PLAN_MODE = "plan-mode://set/"
# The next three are private. Inputs are percent-encoded, and each reply is one JSON content:
#   command://list           a list of {name, description, argument_hint}
#   command://expand/{line}  {parts, model, allowed_tools, source}, or no content for an unknown
#                            name; a part is a text, or a {command} for the host to run
#   attachment://{path}      {content, is_error}, with blocks as Read or LS gives them
# The last two may also hold mini-agent/state, so that an attached file counts as read.
COMMAND_LIST = "command://list"
COMMAND_EXPAND = "command://expand/"
ATTACHMENT = "attachment://"
PREVIEWS = {
    f"preview://{entry.name}/": replace(entry, function=entry.function.preview)
    for entry in TOOLS
    if isinstance(entry.function, edit.EditTool)
}


def outlines() -> list[Tool]:
    """Enough of each tool to show a stored call to it, with no server started."""
    return [Tool(entry.name, "", {}, kind=entry.kind, subject=entry.subject) for entry in TOOLS]


class CoreTools:
    """The server for one project folder. It implements `typedefs.Server`."""

    def __init__(
        self,
        cwd: Path,
        environ: Mapping[str, str],
        finish: bool = False,
        window: int | None = None,
        boundary: Boundary = UNBOUNDED,
    ) -> None:
        compact = window is not None and window <= COMPACT_WINDOW
        self._workspace = Workspace(cwd.resolve(), environ, finish, compact, boundary)
        self._to_thread = boundary.to_thread
        self._table: dict[str, Entry] = {}
        self._table_lock = asyncio.Lock()
        self._own_state: Json = {}  # for a client that does not keep the state for us

    async def list_tools(self) -> list[Tool]:
        entries = (await self._tools()).values()
        if self._workspace.compact:
            return [entry.describe_briefly(COMPACT_TOOLS[entry.name]) for entry in entries]
        return [entry.describe() for entry in entries]

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        tools = await self._tools()
        if name not in tools:
            known = ", ".join(tools)
            return ToolResult.error(valid_unicode(f"Unknown tool {name}. The tools are: {known}."))
        call = self._call(meta)
        result = await tools[name].run(call, arguments)
        return replace(result, state=self._changes(call))

    async def list_resources(self) -> list[str]:
        return [
            SYSTEM_PROMPT,
            COMMAND_LIST,
            SETUP_REPORT,
            *(f"{hook}{{input}}{HOOKED_TOOLS.get(hook, '')}" for hook in HOOKS),
            f"{PLAN_MODE}{{value}}",
            f"{COMMAND_EXPAND}{{line}}",
            f"{ATTACHMENT}{{path}}",
            *(f"{preview}{{input}}" for preview in PREVIEWS),
        ]

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        call = self._call(meta)
        if uri == SYSTEM_PROMPT:
            return [context.system_prompt(call)]
        if uri in (f"{PLAN_MODE}true", f"{PLAN_MODE}false"):
            self._workspace.plan_mode = uri.endswith("true")
            return []
        if uri == COMMAND_LIST:
            return [json.dumps(await self._to_thread(skills.listed, call))]
        if uri == SETUP_REPORT:
            return [json.dumps(await self._to_thread(report, call))]
        for prefix, preview in PREVIEWS.items():
            if uri.startswith(prefix):
                result = await preview.run(call, json.loads(unquote(uri.removeprefix(prefix))))
                return [] if result.is_error else [result.text]
        await self._tools()  # so that the prompt hook can name the files that were skipped
        output = await self._to_thread(_answer, call, uri)
        if output is None:
            return []
        if changes := self._changes(call):
            output[STATE_KEY] = changes
        return [json.dumps(output)]

    async def _tools(self) -> dict[str, Entry]:
        """Made once: providers cache by prefix, so a description must not change in a session."""
        async with self._table_lock:
            if not self._table:
                self._table = await self._to_thread(_table, self._call({}))
        return self._table

    def _call(self, meta: Json) -> Call:
        hidden = Hidden(meta.get(HIDDEN_KEY) or ())
        if STATE_KEY in meta:
            return Call(self._workspace, Memory(meta[STATE_KEY] or {}), hidden)
        return Call(self._workspace, Memory({}, changes=self._own_state), hidden)

    def _changes(self, call: Call) -> Json:
        return {} if call.memory.changes is self._own_state else call.memory.changes


def _table(call: Call) -> dict[str, Entry]:
    sources.name_unused(call)
    details = {"timeout": shell.timeout_ms(call.workspace.environ)}
    entries = [
        *(replace(entry, details=details) for entry in TOOLS),
        agents.entry(definitions.agents(call)),
        *skills.entries(definitions.commands(call) | definitions.skills(call)),
    ]
    if call.workspace.compact:
        entries = [entry for entry in entries if entry.name in COMPACT_TOOLS]
    return {entry.name: entry for entry in entries}


def _answer(call: Call, uri: str) -> Json | None:
    """The resources that take an input in their address, and may change the state."""
    for prefix, hook in HOOKS.items():
        if uri.startswith(prefix):
            return hook(call, json.loads(unquote(uri.removeprefix(prefix))))
    if uri.startswith(COMMAND_EXPAND):
        return skills.expand(call, unquote(uri.removeprefix(COMMAND_EXPAND)))
    if uri.startswith(ATTACHMENT):
        result = skills.named_by_user(call, unquote(uri.removeprefix(ATTACHMENT)))
        return {"content": result.content, "is_error": result.is_error, STATE_KEY: {}}
    raise ValueError(f"Unknown resource: {uri[:100]}")


def main() -> None:
    import argparse

    # The SDK reads stdin in a thread, which KeyboardInterrupt would wait for. Writes are atomic,
    # so it is safe just to end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = argparse.ArgumentParser(
        prog="mini-agent-tools",
        description="Serve mini-agent's tools for the current folder to an MCP client, over stdio.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.parse_args()

    from minikit.tools.stdio import serve

    asyncio.run(serve(CoreTools(Path.cwd(), os.environ), parser.prog))


if __name__ == "__main__":
    from minikit.launch import ensure_environment

    ensure_environment(__file__)
    main()
