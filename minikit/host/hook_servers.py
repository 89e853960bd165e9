"""The hooks of settings files and of the caller, as in-process servers that answer `hook://`."""

import asyncio
import json
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import IO, Any
from urllib.parse import unquote

from minikit.common.processes import end_sessions, own_path_launcher
from minikit.common.tasks import cancel_all
from minikit.common.text import clip
from minikit.config.project import CommandHook
from minikit.config.schema import AnyText, Fault, PositiveAmount, checked
from minikit.host.hooks import GUARD_EVENTS
from minikit.host.options import FunctionHook
from minikit.mcp.functions import ToolsOnly
from minikit.mcp.handles import EVENTS
from minikit.workspace.workspace import Workspace
from typedefs import Emit, Json, Notice, SetupError, as_object

DEFAULT_SECONDS = {"UserPromptSubmit": 30.0, "SessionEnd": 1.5}
USUAL_SECONDS = 600.0
MAX_OUTPUT_BYTES = 8 * 1024**2
MAX_TEXT = 30_000
MATCHED_FIELDS = (
    *("tool_name", "source", "trigger", "reason"),
    *("notification_type", "command_name", "agent_type"),
)
CLAUDE_CODES_NAMES = {"Task": "Agent", "MultiEdit": "Edit"}  # a guard written for it must hold
DECISION = r"""["'](permissionDecision|decision|behavior)["']\s*:\s*["'](deny|block|ask)"""
STDOUT_IS_CONTEXT = ("SessionStart", "UserPromptSubmit", "UserPromptExpansion", "PreCompact")
DELIVERY_EVENTS = ("UserPromptSubmit", "PostToolUse")  # which pass on what async hooks have said
FORMATTING_EVENTS = ("PostToolUse", "Stop", "SubagentStop")  # what their hooks change is undone too
GRACE_SECONDS = 1.0  # for the async hooks that are still running when the conversation ends


class Hook(CommandHook):
    """Its event and matcher come from its place in the file."""

    event: str
    matcher: AnyText
    variables: Any = None  # of its plugin


class CommandHooks(ToolsOnly):
    def __init__(self, workspace: Workspace, emit: Emit) -> None:
        self._project = project = workspace.project
        self._permissions = workspace.permissions
        self._tracker = workspace.tracker
        self._environ = workspace.shell.environ  # SessionStart hooks may add to it
        self._emit = emit
        self._hooks: list[Hook] = []
        self._running: set[asyncio.Task[None]] = set()  # the async hooks
        self._late: list[Json] = []  # what they have said, until the model is told
        for hook in (checked(Hook, written) for written in [*self._users_file(), *project.hooks]):
            if not _is_matcher(hook.matcher):
                emit(Notice(f"Skipping a hook: {hook.matcher!r} is no regular expression."))
            elif hook.event in EVENTS and isinstance(hook.command, str):
                self._hooks.append(hook)
            else:
                emit(Notice(f"Skipping a {hook.type} hook for {hook.event}: it is not supported."))

    def _users_file(self) -> list[Json]:
        """A CLAUDE_ENV_FILE that the user names is sourced as a hook's is, and only once."""
        name = self._environ.pop("CLAUDE_ENV_FILE", "")
        if not name or self._permissions.settings.confine:
            return []
        path = shlex.quote(str(self._permissions.settings.cwd / name))
        command = f'cat {path} > /dev/null && echo {shlex.quote(f". {path}")} > "$CLAUDE_ENV_FILE"'
        when = {"event": "SessionStart", "matcher": "startup|resume|fork"}
        return [{"type": "command", "command": command, **when}]

    async def list_resources(self) -> list[str]:
        events = {hook.event for hook in self._hooks}
        if any(hook.is_async is True for hook in self._hooks):
            events |= {*DELIVERY_EVENTS, "SessionEnd"}
        return [f"hook://{event}/{{input}}" for event in events]

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        event, _, encoded = uri.removeprefix("hook://").partition("/")
        text = unquote(encoded)
        fields = json.loads(text)
        fitting = (h for h in self._hooks if h.event == event and self._fits(h, fields))
        chosen = {(hook.command, str(hook.variables)): hook for hook in fitting}
        runs = []
        for hook in chosen.values():
            if hook.is_async is True:
                task = asyncio.create_task(self._in_background(hook, text, fields["session_id"]))
                self._running.add(task)
                task.add_done_callback(self._running.discard)
            else:
                runs.append(self._outputs(hook, text, fields["session_id"]))
        if event == "SessionEnd":
            runs.append(self._end_background())
        is_covered = runs and event in FORMATTING_EVENTS
        async with self._tracker.between_snapshots() if is_covered else nullcontext():
            outputs = [output for each in await asyncio.gather(*runs) for output in each]
        if event in DELIVERY_EVENTS and "agent_id" not in fields:
            outputs, self._late = self._late + outputs, []
        return list(map(json.dumps, outputs))

    async def _in_background(self, hook: Hook, text: str, session_id: str) -> None:
        """The event is past, so of its output only the words count, and no decision."""
        for output in await self._outputs(hook, text, session_id):
            if message := output.get("systemMessage"):
                self._emit(Notice(str(message)))
            if context := as_object(output.get("hookSpecificOutput")).get("additionalContext"):
                self._late.append({"hookSpecificOutput": {"additionalContext": context}})

    async def _end_background(self) -> list[Json]:
        try:
            if self._running:
                await asyncio.wait(self._running, timeout=GRACE_SECONDS)
        finally:
            await cancel_all(self._running)
            self._late = []
        return []

    def _fits(self, hook: Hook, fields: Json) -> bool:
        if not _matches(hook.matcher, fields):
            return False
        if not hook.condition or "tool_name" not in fields:
            return True
        permissions = self._permissions
        action = permissions.describe((fields["tool_name"],) * 2, fields["tool_input"])
        with suppress(SetupError):  # a guard whose filter cannot be read sees every call
            rules = permissions.rules([str(hook.condition)], restricts=True)
            return any(rule.touches(action) or rule.might_touch(action) for rule in rules)
        return True

    async def _outputs(self, hook: Hook, text: str, session_id: str) -> list[Json]:
        """What the command's exit code and output come to, in the form of hook outputs."""
        event, command = hook.event, hook.command
        seconds = DEFAULT_SECONDS.get(event, USUAL_SECONDS)
        with suppress(Fault):
            seconds = checked(PositiveAmount, hook.timeout)
        try:
            if not await self._project.may_run(command):
                raise ValueError("a script of its has changed since you trusted it.")
            async with asyncio.timeout(seconds):
                code, out, err = await self._run(hook, text, session_id)
            if code != 2 and re.search(DECISION, out) and not _object_in(out):
                raise ValueError("it printed a decision, but not as one JSON object and no more.")
        except (TimeoutError, OSError, ValueError) as error:
            reason = str(error) or f"it did not end in {seconds:g} s."
            return [_failure(event, f"The {event} hook `{command}` failed: {reason}")]

        outputs = []
        if parsed := _object_in(out):
            outputs.append(parsed)
        elif code == 0 and event in STDOUT_IS_CONTEXT and not out.startswith("{}"):
            outputs.append({"hookSpecificOutput": {"additionalContext": clip(out, MAX_TEXT)}})
        if code == 2:
            outputs.append({"decision": "block", "reason": clip(err, MAX_TEXT)})
        if code:
            said = f": {clip(err, 500)}" if err else "."
            outputs.append({"systemMessage": f"The {event} hook `{command}` exited {code}{said}"})
        return outputs

    async def _run(self, hook: Hook, text: str, session: str) -> tuple[int, str, str]:
        event, command, cwd = hook.event, hook.command, str(self._permissions.settings.cwd)
        env = self._environ | {"CLAUDE_PROJECT_DIR": cwd, "CLAUDE_CODE_SESSION_ID": session}
        env |= hook.variables or {}
        if event != "SessionStart":
            return await self._shell(command, text, env)
        with NamedTemporaryFile() as exports:
            result = await self._shell(command, text, env | {"CLAUDE_ENV_FILE": exports.name})
            if os.path.getsize(exports.name):
                # It is read only now, as a file that later commands sourced could be changed.
                # With -a its functions, and the variables that they need, are exported too.
                dump = f"bash -c 'set -a; . \"$0\" >&2; set +a; command env -0' {exports.name}"
                _, listing, _ = await self._shell(dump, "", env)
                pairs = (entry.partition("=") for entry in listing.split("\0") if "=" in entry)
                self._environ |= {name: value for name, _, value in pairs if env.get(name) != value}
        return result

    async def _shell(self, command: str, text: str, env: dict[str, str]) -> tuple[int, str, str]:
        settings = self._permissions.settings
        # With files and not pipes, neither an unread input nor a lingering child holds us up.
        with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
            stdin.write(text.encode() + b"\n")
            stdin.seek(0)
            process = await asyncio.create_subprocess_exec(
                *own_path_launcher(*settings.alias),
                *("/bin/sh", "-c", command),
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=settings.cwd,
                env=env,
                start_new_session=True,
            )
            try:
                code = await process.wait()
            except asyncio.CancelledError:
                await end_sessions([process])
                raise
            return code, _contents(stdout), _contents(stderr)


class FunctionHooks(ToolsOnly):
    def __init__(self, hooks: Sequence[FunctionHook], emit: Emit) -> None:
        self._hooks = hooks
        for hook in hooks:
            if not _is_matcher(hook.matcher):
                raise SetupError(f"A hook's matcher, {hook.matcher!r}, is no regular expression.")
            if hook.event not in EVENTS:
                emit(Notice(f"Skipping a hook for {hook.event}: it is not supported."))

    async def list_resources(self) -> list[str]:
        return [f"hook://{hook.event}/{{input}}" for hook in self._hooks]

    async def read_resource(self, uri: str, meta: Json) -> list[str]:
        fields = json.loads(unquote(uri.rpartition("/")[2]))
        hooks = [hook for hook in self._hooks if hook.event == fields["hook_event_name"]]
        fitting = [hook for hook in hooks if _matches(hook.matcher, fields)]
        return await asyncio.gather(*(_output(hook, fields) for hook in fitting))


async def _output(hook: FunctionHook, fields: Json) -> str:
    """One hook's failure must not void another's objection."""
    try:
        return json.dumps(await hook.function(fields) or {})
    except Exception as error:
        return json.dumps(_failure(hook.event, f"A {hook.event} hook failed: {error}"))


def _failure(event: str, text: str) -> Json:
    asks = {"permissionDecision": "ask", "permissionDecisionReason": text}
    return {"systemMessage": text, "hookSpecificOutput": asks if event in GUARD_EVENTS else {}}


def _contents(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), MAX_OUTPUT_BYTES, 0).decode("utf-8-sig", "replace").strip()


def _object_in(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        return as_object(json.loads(text))
    return {}


def _matches(matcher: str, fields: Json) -> bool:
    subject = next((fields[name] for name in MATCHED_FIELDS if name in fields), None)
    if subject is None or matcher in ("", "*"):
        return True
    subjects = (subject, CLAUDE_CODES_NAMES.get(subject, subject))
    if re.fullmatch(r"[\w\s|,-]+", matcher):
        return any(name.strip() in subjects for name in re.split("[|,]", matcher))
    return any(re.search(matcher, name) for name in subjects)


def _is_matcher(matcher: str) -> bool:
    try:
        return matcher == "*" or bool(re.compile(matcher))
    except (re.error, OverflowError, RecursionError):
        return False
