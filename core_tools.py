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
from minikit.tools import agents, edit, grep, hooks, listing, planning, read, shell, system, web
from minikit.tools.encoding import valid_unicode
from minikit.tools.entry import Entry
from minikit.tools.workspace import Call, Memory, Workspace
from typedefs import STATE_KEY, Json, Tool, ToolResult

BASH, AGENT, PLAN = "bash_callback", "agent_callback", "plan_callback"

# Each tool's description is minikit/prompts/tools/<name>.md.
TOOLS = (
    Entry("Read", read.read, read.READ, read_only=True),
    Entry("Write", edit.write, edit.WRITE),
    Entry("Edit", edit.edit, edit.EDIT),
    Entry("MultiEdit", edit.multi_edit, edit.MULTI_EDIT),
    Entry("Glob", listing.glob, listing.GLOB, read_only=True),
    Entry("Grep", grep.grep, grep.GREP, read_only=True),
    Entry("LS", listing.ls, listing.LS, read_only=True),
    Entry("Bash", shell.bash, shell.BASH, callback=BASH),
    Entry("BashOutput", shell.bash_output, shell.BASH_OUTPUT, read_only=True, callback=BASH),
    Entry("KillShell", shell.kill_shell, shell.KILL_SHELL, callback=BASH),
    Entry("Task", agents.task, agents.TASK, read_only=True, callback=AGENT),
    Entry("TodoWrite", planning.todo_write, planning.TODO_WRITE, read_only=True),
    Entry("ExitPlanMode", planning.exit_plan, planning.EXIT_PLAN, read_only=True, callback=PLAN),
    Entry("WebFetch", web.web_fetch, web.WEB_FETCH, read_only=True, callback=AGENT),
    Entry("WebSearch", web.web_search, web.WEB_SEARCH, read_only=True, callback=AGENT),
)

HOOKS = {
    "hook://UserPromptSubmit/": hooks.user_prompt_submit,
    "hook://SessionStart/": hooks.session_start,
}
SYSTEM_PROMPT = "system-prompt://main"
PLAN_MODE = "plan-mode://set/"


class CoreTools:
    """The server for one project folder. It implements `typedefs.Server`."""

    def __init__(self, cwd: Path, environ: Mapping[str, str]) -> None:
        self._workspace = Workspace(cwd.resolve(), environ)
        self._tools = {entry.name: entry for entry in TOOLS}
        self._own_state: Json = {}  # for a client that does not keep the state for us

    async def list_tools(self) -> list[Tool]:
        return [entry.describe() for entry in self._tools.values()]

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        if name not in self._tools:
            known = ", ".join(self._tools)
            return ToolResult.error(valid_unicode(f"Unknown tool {name}. The tools are: {known}."))
        call = self._call(meta)
        result = await self._tools[name].run(call, arguments)
        return replace(result, state=self._changes(call))

    async def list_resources(self) -> list[str]:
        return [SYSTEM_PROMPT, *(f"{hook}{{input}}" for hook in HOOKS), f"{PLAN_MODE}{{value}}"]

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        call = self._call(meta)
        if uri == SYSTEM_PROMPT:
            return [system.system_prompt(call)]
        if uri in (f"{PLAN_MODE}true", f"{PLAN_MODE}false"):
            self._workspace.plan_mode = uri.endswith("true")
            return []
        for prefix, hook in HOOKS.items():
            if uri.startswith(prefix):
                event = json.loads(unquote(uri.removeprefix(prefix)))
                output = await asyncio.to_thread(hook, call, event)
                if changes := self._changes(call):
                    output[STATE_KEY] = changes
                return [json.dumps(output)]
        raise ValueError(f"Unknown resource: {uri[:100]}")

    def _call(self, meta: Json) -> Call:
        if STATE_KEY in meta:
            return Call(self._workspace, Memory(meta[STATE_KEY] or {}))
        return Call(self._workspace, Memory({}, changes=self._own_state))

    def _changes(self, call: Call) -> Json:
        return {} if call.memory.changes is self._own_state else call.memory.changes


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
    from minikit.checkout import ensure_environment

    ensure_environment(__file__)
    main()
