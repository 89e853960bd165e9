"""What the user permits: the mode, the rules and the project's folders. Each is kept here alone."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from minikit.common.paths import claude_home, home
from minikit.common.text import split_rules
from minikit.config.project import MODES, Entry, Project
from minikit.host.gate.rules import Anchors, Rule
from typedefs import Emit, Notice, SetupError


class Permissions:
    """It begins with what the flags say, and `take_effect` adds the settings files."""

    def __init__(self, project: Project, emit: Emit) -> None:
        self.settings = settings = project.settings
        self.home = home(settings.environ)
        self.plan_mode = False
        self.mode_after_plan = "acceptEdits"  # the mode, whenever plan mode is off
        self.starts_in_plan_mode = False
        self.never_asks = False
        self.sandbox = settings.sandbox  # whether every command is to be confined
        self.deny = self.rules(settings.disallowed_tools, restricts=True)
        self.allow = self.rules(settings.allowed_tools, restricts=False)
        self.ask: list[Rule] = []
        self.turn_rules: list[Rule] = []  # allowed by the slash command that is running
        self.folders = [settings.cwd, *map(self._added_folder, settings.add_dir)]
        self._project = project
        self._emit = emit

    @property
    def mode(self) -> str:
        return "plan" if self.plan_mode else self.mode_after_plan

    @property
    def hidden(self) -> list[str]:
        """See HIDDEN_KEY."""
        rules = [rule for rule in self.deny if rule.tool == "Read" and rule.pattern]
        return [regex for rule in rules for regex in rule.path_regexes]

    @property
    def skill_folders(self) -> list[Path]:
        """The user's, with links followed. The project's are in the project."""
        top = claude_home(self.settings.environ) / "skills"
        with suppress(OSError):
            return [path.resolve() for path in (top, *top.iterdir())]
        return []

    def take_effect(self) -> None:
        project = self._project
        for entry in project.entries("deny", "ask", "allow"):
            self._add_rule(entry)
        self.folders += [self._folder(entry.value) for entry in project.entries("folder")]
        self.sandbox = self.sandbox or bool(project.entries("sandbox"))
        named = [entry.value for entry in project.entries("mode")]
        mode = self.settings.permission_mode or (named[-1] if named else self.mode_after_plan)
        self.never_asks = mode == "dontAsk"
        self.starts_in_plan_mode = mode == "plan"
        if mode != "plan":
            self.set_mode_after_plan(mode)

    def set_mode_after_plan(self, mode: str) -> None:
        if mode == "bypassPermissions" and (bans := self._project.entries("no bypass")):
            raise SetupError(f"{bans[0].source} disables bypassPermissions. Choose another mode.")
        self.mode_after_plan = MODES[mode]

    def rules(self, texts: Iterable[str], *, restricts: bool) -> list[Rule]:
        anchors = Anchors(self.settings.cwd, self.home, self.settings.cwd)
        single = (rule for text in texts for rule in split_rules(text))
        return [Rule.parse(text, anchors, restricts=restricts) for text in single]

    def readable_rules(self, texts: Iterable[str]) -> list[Rule]:
        """Allow rules from an agent's or a command's file. One that is malformed allows nothing."""
        rules = []
        for text in texts:
            try:
                rules += self.rules([text], restricts=False)
            except SetupError as error:
                self._emit(Notice(str(error)))
        return rules

    async def allow_always(self, texts: tuple[str, ...]) -> None:
        for text in texts:
            self._add_rule(Entry("allow", text, self._project.local_path, is_users=False))
        try:
            await asyncio.to_thread(self._project.save_allow_rules, texts)
        except SetupError as error:
            self._emit(Notice(f"The rule holds for this session only. {error}"))

    def _add_rule(self, entry: Entry) -> None:
        cwd = self.settings.cwd if entry.is_users else entry.source.parent.parent
        anchors = Anchors(cwd, self.home, entry.source.parent if entry.is_users else cwd)
        try:
            rule = Rule.parse(str(entry.value), anchors, restricts=entry.kind != "allow")
        except SetupError as error:
            if entry.kind != "allow":  # going on without it would be unsafe
                raise SetupError(f"{entry.source}: {error}") from None
            self._emit(Notice(f"{entry.source}: {error}"))
        else:
            {"deny": self.deny, "ask": self.ask, "allow": self.allow}[entry.kind].append(rule)

    def _added_folder(self, name: str) -> Path:
        folder = self._folder(name)
        if not folder.is_dir():
            raise SetupError(f"--add-dir: {folder} is not a folder. Make it, or check the name.")
        return folder

    def _folder(self, name: str) -> Path:
        return (self.settings.cwd / os.path.expanduser(name)).resolve()
