#!/usr/bin/env python3
"""The built-in MCP server: the agent's tools, its reminders and its system prompt.

The agent calls `CoreTools` in process. Run as a program, this serves the same object over stdio.
"""

import asyncio
import inspect
import json
import os
import signal
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from minikit import __version__
from minikit.common.boundary import UNBOUNDED, Boundary
from minikit.common.git import with_trusted_path
from minikit.common.paths import repository_root
from minikit.common.text import valid_unicode
from minikit.prompts import prompt
from minikit.tools import callbacks, context, schemas
from minikit.tools.call import Call, Choices, Hidden, Project, ToolError
from minikit.tools.project import definitions, instructions, sources
from typedefs import HIDDEN_KEY, STATE_KEY, Json, Tool, ToolKind, ToolResult

if TYPE_CHECKING:
    from minikit.common.plugins import Plugin


class Entry(NamedTuple):
    """A tool's function takes a Call and the arguments by name, and returns a text or a result."""

    function: str  # as module:name under minikit.tools, so that it is imported only when called
    kind: ToolKind
    subject: str = ""
    callback: str = ""
    read_only: bool = False


# Each tool's description is in minikit/prompts/tools.md, and its parameters in tools/schemas.py.
TOOLS = {
    "Read": Entry("files.read:read", "read", "file_path", read_only=True),
    "Write": Entry("files.edit:write", "edit", "file_path"),
    "Edit": Entry("files.edit:edit", "edit", "file_path"),
    "MultiEdit": Entry("files.edit:multi_edit", "edit", "file_path"),
    "apply_patch": Entry("files.patch:apply_patch", "edit", "input"),
    "Glob": Entry("search.listing:glob", "search", "pattern", read_only=True),
    "Grep": Entry("search.grep:grep", "search", "pattern", read_only=True),
    "LS": Entry("search.listing:ls", "read", "path", read_only=True),
    "Bash": Entry("callbacks:bash", "execute", "command", callbacks.BASH),
    "BashOutput": Entry(
        "callbacks:bash_output", "other", "bash_id", callbacks.BASH, read_only=True
    ),
    "KillShell": Entry("callbacks:kill_shell", "other", "shell_id", callbacks.BASH),
    "TodoWrite": Entry("context:todo_write", "think", read_only=True),
    "ExitPlanMode": Entry("callbacks:exit_plan", "think", "", callbacks.PLAN, read_only=True),
    "AskUserQuestion": Entry("callbacks:ask_user", "think", "", callbacks.QUESTION, read_only=True),
    "WebFetch": Entry("web:web_fetch", "fetch", "url", callbacks.AGENT, read_only=True),
    "WebSearch": Entry("web:web_search", "search", "query", callbacks.AGENT, read_only=True),
    "Task": Entry("project.agents:task", "other", "description", callbacks.AGENT, read_only=True),
    "Skill": Entry("project.skills:use", "other", "skill", read_only=True),
}

# A window no larger than this gets only these tools, with only these optional parameters.
COMPACT_WINDOW = 16_384
COMPACT_TOOLS = {"Read": ("offset",), "Write": (), "Edit": (), "apply_patch": (), "Bash": ()}

HOOKS = {
    "hook://UserPromptSubmit/": context.user_prompt_submit,
    "hook://SessionStart/": context.session_start,
    "hook://PostToolUse/": context.post_tool_use,
}
HOOKED_TOOLS = {"hook://PostToolUse/": "#Read,Write,Edit,MultiEdit"}  # other calls cost nothing
PREVIEWS = {f"preview://{name}/": name for name in TOOLS if TOOLS[name].kind == "edit"}
SETUP_REPORT = "setup://report"
SYSTEM_PROMPT = "system-prompt://main"
MAIN_AGENT = "setup://main-agent"  # private: the limits and the model of the one that --agent names
SKILL_NAME = "setup://skill-name/"  # private: the listed name that a short one stands for
PLAN_MODE = "plan-mode://set/"
# The next four are private. Inputs are percent-encoded, and each reply is one JSON content:
#   setup://definitions      {agents, skills}, each with descriptions by name
#   command://list           a list of {name, description, argument_hint}
#   command://expand/{line}  {parts, model, allowed_tools, source}, or no content for an unknown
#                            name; a part is a text, or a {command} for the host to run
#   attachment://{path}      {content, is_error}, with blocks as Read or LS gives them
# The last two may also hold mini-agent/state, so that an attached file counts as read.
COMMAND_LIST = "command://list"
DEFINITIONS = "setup://definitions"
COMMAND_EXPAND = "command://expand/"
ATTACHMENT = "attachment://"


def outlines() -> list[Tool]:
    """Enough of each tool to show a stored call to it, with no server started."""
    return [Tool(name, "", {}, kind=row.kind, subject=row.subject) for name, row in TOOLS.items()]


class CoreTools:
    """The server for one project folder. It implements `typedefs.Server`."""

    def __init__(
        self,
        cwd: Path,
        environ: Mapping[str, str],
        finish: bool = False,
        window: int | None = None,
        boundary: Boundary = UNBOUNDED,
        choices: Choices | None = None,
        plugins: Sequence["Plugin"] = (),
    ) -> None:
        compact = window is not None and window <= COMPACT_WINDOW
        self._project = Project(cwd.resolve(), environ, finish, compact, boundary, plugins)
        self._project.choices = choices or Choices()
        self._offered: dict[str, Tool] = {}
        self._offer_lock = asyncio.Lock()
        self._own_state: Json = {}  # for a client that does not keep the state for us

    async def list_tools(self) -> list[Tool]:
        tools = list((await self._tools()).values())
        return [_in_brief(tool) for tool in tools] if self._project.compact else tools

    async def call_tool(self, name: str, arguments: Json, meta: Json) -> ToolResult:
        call = self._call(meta)
        result = await self._run(call, name, arguments)
        return replace(result, state=_changes(call))

    async def list_resources(self) -> list[str]:
        return [
            SYSTEM_PROMPT,
            COMMAND_LIST,
            DEFINITIONS,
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
            self._project.plan_mode = uri.endswith("true")
            return []
        for prefix, name in PREVIEWS.items():
            if uri.startswith(prefix):
                call.is_preview = True
                result = await self._run(call, name, json.loads(unquote(uri.removeprefix(prefix))))
                return [] if result.is_error else [result.diff]
        if uri.startswith("hook://"):
            await self._tools()  # so that the hook can name the files that were skipped
        output = await self._project.boundary.to_thread(_answer, call, uri)
        if changes := _changes(call):
            output[STATE_KEY] = changes
        return [] if output is None else [json.dumps(output)]

    async def _tools(self) -> dict[str, Tool]:
        """They are described once, since providers cache by prefix."""
        async with self._offer_lock:
            if not self._offered:
                self._offered = await self._project.boundary.to_thread(_describe, self._call({}))
        return self._offered

    def _call(self, meta: Json) -> Call:
        # Writes go to the chain's first map, so the client's state is never changed.
        memory = ChainMap({}, meta[STATE_KEY] or {}) if STATE_KEY in meta else self._own_state
        return Call(self._project, memory, Hidden(meta.get(HIDDEN_KEY) or ()))

    async def _run(self, call: Call, name: str, arguments: Json) -> ToolResult:
        tools = await self._tools()
        try:
            if name not in tools:
                raise ToolError(f"Unknown tool {name}. The tools are: {', '.join(tools)}.")
            arguments = schemas.check(arguments, tools[name].input_schema)
            function = await asyncio.to_thread(
                resolve_name, f"minikit.tools.{TOOLS[name].function}"
            )
            if inspect.iscoroutinefunction(function):
                reply = await function(call, **arguments)
            else:
                reply = await self._project.boundary.to_thread(function, call, **arguments)
            return reply if isinstance(reply, ToolResult) else ToolResult.of(valid_unicode(reply))
        except ToolError as error:
            problem = str(error)
        except OSError as error:
            problem = f"{name} failed: {error.strerror or error}"
            problem += f": {error.filename}" if error.filename else "."
        except Exception as error:  # a fault in one tool must not end the conversation
            problem = f"{name} failed: {type(error).__name__}: {error}"
        finally:
            call.abandoned = True
        return ToolResult.error(valid_unicode(problem))


def _changes(call: Call) -> Json:
    """What the client must merge into the state that it keeps."""
    if not isinstance(call.memory, ChainMap):
        return {}
    written, stored = call.memory.maps
    return {key: value for key, value in written.items() if value != stored.get(key)}


def _describe(call: Call) -> dict[str, Tool]:
    sources.name_unused(call)
    agents, skills = definitions.agents(call), definitions.for_the_model(call)
    call.project.listed = {"agents": agents, "skills": skills}
    if (style := call.project.environ.get("MINI_AGENT_OUTPUT_STYLE", "default")) != "default":
        from minikit.tools.project import styles

        call.project.listed["style"] = styles.named(call, style)
    menus = {"Task": definitions.about_agents(agents), "Skill": definitions.about_skills(skills)}
    parameters = schemas.PARAMETERS | {"Task": schemas.task_parameters(list(menus["Task"]))}
    timeout = callbacks.timeout_ms(call.project.environ)
    tools = {}
    for name in COMPACT_TOOLS if call.project.compact else TOOLS:
        entry, menu = TOOLS[name], definitions.menu(menus.get(name, {}))
        description = prompt(f"tools/{name}", menu=menu, timeout=timeout)
        kinds = (entry.callback,) if entry.callback else ()
        tools[name] = Tool(
            name, description, parameters[name], entry.read_only, kinds, entry.kind, entry.subject
        )
    return {name: tool for name, tool in tools.items() if skills or name != "Skill"}


def _in_brief(tool: Tool) -> Tool:
    """The tool for a small window. A call may still give the parameters that this leaves out."""
    schema = tool.input_schema
    kept = (*schema["required"], *COMPACT_TOOLS[tool.name])
    brief = {**schema, "properties": {name: schema["properties"][name] for name in kept}}
    return replace(tool, description=prompt(f"compact/{tool.name}"), input_schema=brief)


def _answer(call: Call, uri: str) -> Any:
    """The value of a resource that works on files, or None for no content."""
    for prefix, hook in HOOKS.items():
        if uri.startswith(prefix):
            return hook(call, json.loads(unquote(uri.removeprefix(prefix))))
    if uri == SETUP_REPORT:
        return instructions.report(call)
    if uri == DEFINITIONS:
        return {
            "agents": definitions.about_agents(definitions.agents(call)),
            "skills": definitions.about_skills(definitions.skills(call)),
        }
    from minikit.tools.project import agents, skills

    if uri == MAIN_AGENT:
        return agents.take_as_main(call)
    if uri.startswith(SKILL_NAME):
        return {"skill": skills.listed_name(call, unquote(uri.removeprefix(SKILL_NAME)))}
    if uri == COMMAND_LIST:
        return skills.listed(call)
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

    cwd = Path.cwd()
    environ = with_trusted_path(os.environ, [repository_root(cwd) or cwd])
    asyncio.run(serve(CoreTools(cwd, environ), parser.prog))


if __name__ == "__main__":
    from minikit.launch import ensure_environment

    ensure_environment(__file__)
    main()
