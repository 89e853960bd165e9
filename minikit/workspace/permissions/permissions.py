"""What the user permits: the mode, the rules and the project's folders. Each is kept here alone."""

import asyncio
import glob
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from minikit.common.git import with_trusted_path, with_users_path
from minikit.common.paths import Alias, claude_home, home, repository_root, tokens_folder
from minikit.common.text import split_rules
from minikit.config.project import Entry, Project
from minikit.prompts import prompt
from minikit.workspace.permissions.rules import EDIT_TOOLS, Anchors, Rule
from minikit.workspace.sandbox.confinement import Confinement, own_folders_in
from typedefs import Block, Emit, Json, Message, Notice, SetupError, Tool, text_block

if TYPE_CHECKING:
    from minikit.workspace.permissions.actions import Action

NO_SANDBOX = "No sandbox works here, so commands ask. mini-agent --doctor says how to get one."
NOTES = ("confined_attended", "confined_unattended", "confined_trial", "confined_always")


class Permissions:
    """It begins with what the flags say, and `take_effect` adds the settings files."""

    def __init__(self, project: Project, emit: Emit, is_attended: bool) -> None:
        self.settings = settings = project.settings
        self.home = home(settings.environ)
        self._anchors = Anchors(settings.cwd, self.home, settings.cwd, settings.alias)
        self.plan_mode = False
        self.is_attended = is_attended
        # Until the sandbox has been tried, `lacks_sandbox` says only what is known without trying.
        has_none = settings.environ.get("MINI_AGENT_SANDBOX_BACKEND") == "none"
        self.lacks_sandbox = has_none or sys.platform != "linux"
        self._is_turned_off = False
        self.lacks_journal = False  # whether the sandbox has been found to have no listener
        self._needs_journal = False  # as a mere default outside git, auto needs the journal
        self.starts_in_plan_mode = False
        self.sandbox = settings.sandbox or settings.confine  # whether the user insists on it
        self.deny = self.rules(settings.disallowed_tools, restricts=True)
        self.allow = self.rules(settings.allowed_tools, restricts=False)
        self.ask: list[Rule] = []
        self.turn_rules: list[Rule] = []  # allowed by the slash command that is running
        self.folders = [settings.cwd, *map(self._added_folder, settings.add_dir)]
        self.read_only_folders: list[Path] = []
        self._repository = repository_root(settings.cwd)
        self.own_folders: list[Path] = []  # the user's settings, if they are in the project
        self.excluded: list[Rule] = []  # commands that are kept out of the sandbox
        self.also_readable: list[Path] = []  # the bundled servers' own folders
        self._also_shown: list[Path] = []  # to confined commands
        self.also_writable: list[Path] = []  # for confined commands, besides the folders
        # A confined agent's shell masks these instead, which lets its project show through.
        self._unreadable = [] if settings.confine else [*map(self._folder, settings.deny_read)]
        self._unwritable: list[Path] = []
        self._denied_globs: list[Rule] = []  # those of sandbox.filesystem, which bind only commands
        self._chosen_mode = "acceptEdits" if is_attended else "auto"
        self._project = project
        self._emit = emit
        # For the programs that the host runs itself. It is shared, and follows the folders.
        self.host_environ = settings.without_keys(settings.environ)
        self._narrow_path()

    @property
    def mode(self) -> str:
        return "plan" if self.plan_mode else self.mode_after_plan

    @property
    def mode_after_plan(self) -> str:
        """The mode, whenever plan mode is off."""
        is_unavailable = self.lacks_sandbox or (self._needs_journal and self.lacks_journal)
        is_replaced = self._chosen_mode == "auto" and is_unavailable
        return "acceptEdits" if is_replaced else self._chosen_mode

    @property
    def is_manual(self) -> bool:
        """Whether, outside plan mode, only a rule or the user lets anything change."""
        return self.mode_after_plan in ("manual", "dontAsk")

    @property
    def never_asks(self) -> bool:
        return self._chosen_mode == "dontAsk" or self.settings.permission_prompts == "none"

    @property
    def uses_sandbox(self) -> bool:
        """Whether commands would be confined, as things stand, if a sandbox works."""
        is_free = self._is_turned_off or self.mode == "bypassPermissions"
        return self.sandbox or not is_free

    @property
    def asks_about_paths(self) -> bool:
        """Whether a command asks for a hidden path that it names. If not, it runs without it."""
        is_settled = self.settings.confine or self.mode_after_plan == "bypassPermissions"
        return self.is_attended and not is_settled

    @property
    def accepts_edits(self) -> bool:
        """Whether making a file in the project needs no approval."""
        limits = [rule for rule in self.deny + self.ask if rule.pattern is None]
        is_limited = any(rule.names(EDIT_TOOLS) for rule in limits)
        return self.mode in ("acceptEdits", "auto") and not is_limited

    @property
    def file_denials(self) -> list[Rule]:
        """The deny rules that the sandbox enforces."""
        return [rule for rule in self.deny if rule.pattern and rule.tool in ("Read", *EDIT_TOOLS)]

    def confinement(self) -> Confinement:
        rules = self.file_denials + self._denied_globs
        reads = [regex for rule in rules if rule.tool == "Read" for regex in rule.path_regexes]
        writes = [regex for rule in rules if rule.tool != "Read" for regex in rule.path_regexes]
        return Confinement(
            writable=(*self.folders, *self.also_writable),
            shown=(*self._also_shown, *self.read_only_folders, *self.skill_folders),
            unreadable=tuple(self._unreadable),
            unwritable=tuple(self._unwritable),
            unreadable_patterns=tuple(reads),
            unwritable_patterns=tuple(writes),
            is_dry_run=self.plan_mode,
        )

    @property
    def hidden(self) -> list[str]:
        """Regular expressions for the paths that servers must keep out of their results."""
        rules = [rule for rule in self.deny if rule.tool == "Read" and rule.pattern]
        return [regex for rule in rules for regex in rule.path_regexes]

    @property
    def reached_folders(self) -> list[Path]:
        """The project's first. Commands also reach the repository that it is a subfolder of."""
        root, folders = self._repository, self.folders + self.read_only_folders
        if not root or root in folders or self.home.is_relative_to(root) or self.settings.confine:
            return folders
        return [*folders, root]

    @property
    def skill_folders(self) -> list[Path]:
        """The folders of the user's own skills and of plugins, with links followed."""
        top = claude_home(self.settings.environ) / "skills"
        folders = [plugin.root for plugin in self._project.plugins]
        with suppress(OSError):
            folders += [path.resolve() for path in (top, *top.iterdir())]
        return [] if self.settings.confine else folders

    def sandbox_note(self, messages: list[Message]) -> list[Block]:
        """Tells the model how commands are confined, unless the last such note is still true.

        It is a note beside a prompt, since a change to the system prompt would spoil the cache.
        """
        notes = {name: _note(name) for name in ("unconfined", *NOTES)}
        prompts = (message for message in reversed(messages) if message.role == "user")
        texts = (block.get("text") for message in prompts for block in reversed(message.content))
        told = next((text for text in texts if text in notes.values()), notes["unconfined"])
        note = notes[self._name_of_note()]
        return [] if note == told else [text_block(note)]

    def _name_of_note(self) -> str:
        if self.lacks_sandbox or not self.uses_sandbox:
            return "unconfined"
        if self.plan_mode and not self.is_manual:
            return "confined_trial"
        if self.settings.confine:
            return "confined_always"
        return "confined_attended" if self.is_attended else "confined_unattended"

    def take_effect(self) -> None:
        project = self._project
        for entry in project.entries("deny", "ask", "allow"):
            self._add_rule(entry)
        self.folders += [self._folder(entry.value) for entry in project.entries("folder")]
        self.own_folders = own_folders_in(self.folders, self.settings.environ)
        tokens = tokens_folder(self.settings.environ).resolve()
        if tokens.exists() and any(map(tokens.is_relative_to, self.folders)):
            self.deny += self.rules([f"Read(/{tokens}/**)"], restricts=True)  # searches skip them
        self._turn_sandbox_on_or_off()
        self._take_sandbox_settings()
        self._narrow_path()
        self._choose_mode()

    def inherit(self, original: "Permissions") -> None:
        """For a copy. Other copies share the added folders, so it may only read those."""
        move = Alias(str(original.settings.cwd), str(self.settings.cwd))

        def moved(rules: list[Rule]) -> list[Rule]:
            return [rule.for_copy(move, self.settings.alias) for rule in rules]

        self.deny, self.ask = moved(original.deny), moved(original.ask)
        self.allow = moved(original.allow + original.turn_rules)
        self.folders[1:] = []
        self.read_only_folders = original.reached_folders[1:]
        self.set_mode_after_plan(original.mode_after_plan)
        self.starts_in_plan_mode = False

    def add_folder(self, name: str) -> Path:
        environ = self.settings.environ
        if self.settings.confine:
            raise SetupError("A confined agent has one folder, so it cannot be given another.")
        folder, tokens = self._added_folder(name), tokens_folder(environ)
        if tokens.exists() and tokens.resolve().is_relative_to(folder):
            # Servers learn what to keep out of searches only as they start.
            raise SetupError(
                f"{folder} holds your sign-ins. Start with --add-dir, which hides them."
            )
        self.folders += [] if folder in self.folders else [folder]  # the servers share this list
        self.own_folders = own_folders_in(self.folders, environ)
        self._narrow_path()
        return folder

    @property
    def _writable(self) -> list[Path]:
        return [*self.reached_folders, *self.also_writable, Path(self.settings.alias.original)]

    def _narrow_path(self) -> None:
        self.host_environ |= with_trusted_path(self.host_environ, self._writable)

    def environ_without_projects(self) -> dict[str, str]:
        """For the user's own programs that run outside unasked, such as apiKeyHelper."""
        return with_users_path(self.settings.environ, self._writable)

    def _choose_mode(self) -> None:
        settings, named = self.settings, self._project.entries("mode")
        chosen, default = settings.permission_mode, settings.default_permission_mode
        if named and not chosen:
            chosen = named[-1].value
        self.starts_in_plan_mode = (chosen or default) == "plan"
        modes = (mode for mode in (chosen, default) if mode and mode != "plan")
        self.set_mode_after_plan(next(modes, self._chosen_mode))
        is_default = self.is_attended and chosen in (None, "plan")
        self._needs_journal = is_default and not repository_root(settings.cwd)

    def take_sandbox(self, works: bool, can_protect: bool, has_listener: bool) -> None:
        """Notes what trying the sandbox showed. A user who insists on one was told at the start."""
        if not works and not self.lacks_sandbox and not self.sandbox:
            self._emit(Notice(NO_SANDBOX))
        self.lacks_sandbox = not can_protect
        self.lacks_journal = not has_listener

    def _turn_sandbox_on_or_off(self) -> None:
        settings, named = self.settings, self._project.entries("sandbox")
        if self.sandbox or settings.no_sandbox:
            self._is_turned_off = not self.sandbox
        elif named:
            self.sandbox, self._is_turned_off = named[-1].value, not named[-1].value
            if self._is_turned_off:
                self._emit(Notice(f"{named[-1].source} turns the sandbox off."))
        self.lacks_sandbox |= self._is_turned_off

    def _take_sandbox_settings(self) -> None:
        entries = self._project.entries
        for path in map(self._path_in, entries("allow read")):
            self._also_shown += map(Path, glob.glob(str(path), recursive=True) or [str(path)])
        for entry in entries("allow write"):
            if (path := self._real(self._path_in(entry))).exists():
                self.also_writable.append(path)
            else:
                self._emit(Notice(f"{entry.source}: allowWrite names {path}. Make that first."))
        for entry in entries("deny read", "deny write"):
            path, is_read = self._path_in(entry), entry.kind == "deny read"
            if glob.has_magic(entry.value):
                text = f"{'Read' if is_read else 'Edit'}(/{path})"
                self._denied_globs.append(Rule(text, self._anchors, restricts=True))
            else:
                (self._unreadable if is_read else self._unwritable).append(self._real(path))
        for entry in entries("excluded command"):
            text = f"Bash({entry.value}{'' if '*' in entry.value else ':*'})"
            self.excluded.append(Rule(text, self._anchors, restricts=True))

    def _path_in(self, entry: Entry) -> Path:
        """A path of sandbox.filesystem. Unlike in a rule, one slash makes it absolute."""
        name = str(entry.value).removesuffix("/**")
        if name.partition("/")[0] == "~":
            return self.home / name[2:]
        base = entry.source.parent if entry.is_users else entry.source.parent.parent
        return Path("/", name.lstrip("/")) if name.startswith("/") else base / name

    def set_mode_after_plan(self, mode: str) -> None:
        if mode == "bypassPermissions" and (bans := self._project.entries("no bypass")):
            raise SetupError(f"{bans[0].source} disables bypassPermissions. Choose another mode.")
        self._chosen_mode, self._needs_journal = mode, False

    def describe(
        self, names: tuple[str, ...], arguments: Json, tool: Tool | None = None
    ) -> "Action":
        """What a call would do. The first request needs none of the code for that."""
        from minikit.workspace.permissions.actions import describe_call

        return describe_call(names, arguments, self._anchors, tool)

    def rules(self, texts: Iterable[str], *, restricts: bool) -> list[Rule]:
        single = (rule for text in texts for rule in split_rules(text))
        return self.whole_rules(single, restricts=restricts)

    def whole_rules(self, texts: Iterable[str], *, restricts: bool) -> list[Rule]:
        """One for each text. Splitting would break a rule that quotes a parenthesis."""
        return [Rule(text, self._anchors, restricts=restricts) for text in texts]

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
        await self.save("allow", texts)

    async def save(self, kind: str, texts: tuple[str, ...]) -> None:
        try:
            await asyncio.to_thread(self._project.save, kind, texts, self.host_environ)
        except SetupError as error:
            self._emit(Notice(f"That is allowed for this session only. {error}"))

    def _add_rule(self, entry: Entry) -> None:
        cwd = self.settings.cwd if entry.is_users else entry.source.parent.parent
        root = entry.source.parent if entry.is_users else cwd
        anchors = Anchors(cwd, self.home, root, self.settings.alias)
        try:
            rule = Rule(str(entry.value), anchors, restricts=entry.kind != "allow")
        except SetupError as error:
            if entry.kind != "allow":  # going on without it would be unsafe
                raise SetupError(f"{entry.source}: {error}") from None
            self._emit(Notice(f"{entry.source}: {error}"))
        else:
            {"deny": self.deny, "ask": self.ask, "allow": self.allow}[entry.kind].append(rule)

    def _added_folder(self, name: str) -> Path:
        folder = self._folder(name)
        if not folder.is_dir():
            raise SetupError(f"{folder} is not a folder to add. Make it, or check the name.")
        return folder

    def _folder(self, name: str) -> Path:
        return self._real(self.settings.path(name))

    def _real(self, path: Path) -> Path:
        return Path(self.settings.alias.resolve(str(path)))


def _note(name: str) -> str:
    text = prompt(f"permissions/{name}", sandbox=prompt("permissions/confined"))
    return f"<system-reminder>\n{text}\n</system-reminder>"
