"""An agent's settings: flags first, then the environment, then config.toml."""

import io
import json
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from minikit.common.checkout import require_extra
from minikit.common.files import parse_json, read_text, read_toml
from minikit.common.masks import Masks
from minikit.common.paths import Alias, config_folder, with_home
from minikit.common.text import did_you_mean, split_rules
from minikit.config import schema
from minikit.config.schema import Amount, Count, Name, Names, PositiveAmount, PositiveCount, Switch
from minikit.models.catalogue import provider_key_names
from minikit.models.model import headers_in, secrets_in_headers
from typedefs import EFFORTS, Json, ModelOptions, SetupError

if TYPE_CHECKING:
    from minikit.tracing import Tracing

PERMISSION_MODES = (
    *("manual", "default", "dontAsk"),
    *("acceptEdits", "auto", "plan", "bypassPermissions"),
)
SETTING_SOURCES = ("user", "project", "local")
# No common format takes a budget for thinking, so one becomes the first effort that has room.
THINKING_TOKENS = {"none": 0, "low": 4096, "medium": 16_384}
# A restriction that was set for good must not vanish because a run adds another.
ADDS_UP = ("disallowed_tools", "deny_read")


def our_mode(name: str) -> str:
    """Claude Code's name for the manual mode is `default`."""
    return "manual" if name == "default" else name


def _words(value: object) -> list[object]:
    """Each text may hold several words, or none."""
    texts = schema.listed(value)
    return [w for text in texts for w in (split_rules(text) if isinstance(text, str) else [text])]


def _as_list(value: object) -> object:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, int) else value


Words = Annotated[tuple[Name, ...], schema.Check("names, with commas between them", _words)]
Sources = Annotated[
    tuple[Annotated[str, schema.one_of(SETTING_SOURCES)], ...], schema.Check(before=_words)
]
Effort = Annotated[str, schema.one_of(EFFORTS)]
Mode = Annotated[str, schema.one_of(PERMISSION_MODES), schema.Check(before=our_mode)]
JsonText = Annotated[
    Name, schema.Check(before=lambda v: json.dumps(v) if isinstance(v, dict) else v)
]


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)  # Settings gets those
class LastingSettings:
    """Each field is a keyword, a MINI_AGENT_ variable and a key of config.toml."""

    model: Name | None = None
    digest_model: Name | None = None
    fallback_model: Names = ()  # each may be several, with commas between them
    force_model: Name | None = None  # replaces every model that a calling program names
    base_url: Name | None = None
    effort: Effort | None = None
    mcp: Names = ("builtin",)
    mcp_config: Names = ()
    with_: Names = ()  # the bundled servers; only the keyword has the underscore
    plugin_dir: Names = ()
    strict_mcp_config: Switch = False
    setting_sources: Sources = SETTING_SOURCES
    builtin_tools: Words = ("default",)  # the only ones that are offered; "default" is all
    disable_slash_commands: Switch = False
    allow_callbacks: Switch = False
    tool_search: Switch = True  # whether many outside tools are offered by name alone
    permission_mode: Mode | None = None
    allowed_tools: Names = ()
    disallowed_tools: Names = ()
    add_dir: Names = ()
    sandbox: Switch = False
    no_sandbox: Switch = False
    allow_host: Names = ()  # that sandboxed commands may reach
    pass_env: Names = ()  # variables that sandboxed commands get, though they look like credentials
    deny_read: Names = ()  # folders that sandboxed commands may not read
    max_undo_copy_mb: PositiveAmount = 500  # of one file, without asking
    system_prompt: schema.Text | None = None
    append_system_prompt: schema.Text | None = None
    verbose: Switch = False
    otel: Switch = False  # whether to export traces
    context_window: PositiveCount | None = None
    max_turns: PositiveCount | None = None
    max_budget_usd: PositiveAmount | None = None
    max_input_tokens: PositiveCount | None = None
    max_seconds: PositiveAmount | None = None


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)  # Settings gets those
class RunSettings:
    """Each field is a keyword only."""

    default_permission_mode: Mode | None = None  # for when neither a flag nor a file names one
    resume: Name | None = None
    continue_: Switch = False
    require_finish: Switch = False
    json_schema: JsonText | None = None
    check: Name | None = None  # a command that must pass before a run is done
    best_of: Annotated[Name, schema.Check(before=_as_list)] | None = None  # a count, or models
    fork_session: Switch = False
    session_id: Name | None = None
    name: Name | None = None  # of the conversation
    resume_session_at: Name | None = None  # the id of the last message to keep
    resume_drops_turn: Name | None = None  # the id of the only prompt that may follow it
    agents: JsonText | None = None  # definitions by name, or the path of a file of them
    agent: Name | None = None  # the sub-agent whose definition the main agent takes
    system_prompt_file: Name | None = None
    append_system_prompt_file: Name | None = None
    thinking: Annotated[str, schema.one_of(("adaptive", "enabled", "disabled"))] | None = None
    max_thinking_tokens: Count | None = None
    permission_prompts: Annotated[str, schema.one_of(("host", "none"))] = "host"
    no_session_persistence: Switch = False
    transcript_folder: Name | None = None  # in place of Claude Code's
    settings: JsonText | None = None  # in the form of Claude Code's files, or the path of one
    trust: Switch = False
    confine: Switch = False  # whether the agent is kept to its project, whatever anybody answers
    copy_of: Name | None = None  # the project of which `cwd` is a copy, and whose path it takes
    execute_tools: Switch = True
    keep_background: Switch = False  # whether commands outside the sandbox outlive the agent
    env_file: Name | None = None


class AgentDefinition(schema.JsonObject):
    """What each of `agents` must have. Its other keys are those of an agent's file."""

    description: Name
    prompt: schema.Text


LASTING: Json = {member.name: member.type for member in fields(LastingSettings)}
PER_RUN: Json = {member.name: member.type for member in fields(RunSettings)}
# What a [models."NAME"] table may set.
PER_MODEL: Json = {
    "base_url": Name,
    "api_key_env": Name,
    "headers": Annotated[dict[str, str], schema.Check("a table of names and texts")],
    "effort": Effort,
    "timeout": PositiveAmount,
    "max_retries": Count,
    "temperature": Amount,
    "context_window": PositiveCount,
    "max_output_tokens": PositiveCount,
    "vision": Switch,
    "tool_calling": Switch,
    "printed_calls": Switch,
    "input_price": Amount,
    "output_price": Amount,
    "cache_read_price": Amount,
    "cache_write_price": Amount,
}


@dataclass(frozen=True, eq=False, repr=False)
class Settings(LastingSettings, RunSettings):
    """All that was chosen for one agent, checked."""

    cwd: Path
    environ: Mapping[str, str]  # with the variables of env_file
    model_tables: dict[str, Json] = field(default_factory=dict)
    flagged: frozenset[str] = frozenset()  # the names that a flag set
    overridden: frozenset[str] = frozenset()  # or that a flag or a variable set

    @cached_property
    def alias(self) -> Alias:
        return Alias(os.path.realpath(self.copy_of or self.cwd), str(self.cwd))

    @cached_property
    def agent_definitions(self) -> Json:
        if not (text := self.agents):
            return {}
        if not text.startswith("{"):
            text = read_text(self.path(text))
        definitions = parse_json(text, "--agents")
        try:
            schema.checked(dict[str, AgentDefinition], definitions)
        except schema.Fault as fault:
            raise SetupError(f"--agents: {fault}.") from None
        return definitions

    def path(self, name: str) -> Path:
        """A path as the user gave it. Its `~` is the agent's home, and not the process's."""
        return self.cwd / os.path.expanduser(with_home(name, self.environ))

    def loads(self, project_file: str | Path) -> bool:
        """Whether `setting_sources` has the source of one of the project's files."""
        is_local = ".local." in os.path.basename(project_file)
        return ("local" if is_local else "project") in self.setting_sources

    def keys_in(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Those that hold a key to a model: a provider's, or one that a model's table names."""
        own = {table.get("api_key_env") for table in self.model_tables.values()}
        names = provider_key_names(variables) | own
        return {name: value for name, value in variables.items() if name in names}

    def secrets_in(self, variables: Mapping[str, str]) -> dict[str, str]:
        """The keys to models and the credentials in the headers sent to them, each with a name."""
        headers = [table.get("headers", {}) for table in self.model_tables.values()]
        headers.append(headers_in(variables, "anthropic"))
        in_headers = [secret for each in headers for secret in secrets_in_headers(each)]
        keys = {key: name for name, key in self.keys_in(variables).items()}
        return dict.fromkeys(in_headers, "header") | keys

    def masks_for_keys(self) -> Masks:
        return Masks(self.secrets_in(self.environ), self.environ)

    def without_keys(self, variables: Mapping[str, str]) -> dict[str, str]:
        keys = self.keys_in(variables)
        return {name: value for name, value in variables.items() if name not in keys}

    def main_model_options(self, name: str) -> ModelOptions:
        """A model's table beats the top of config.toml, and loses to flags and variables."""
        general = {key: getattr(self, key, None) for key in PER_MODEL}
        urgent = {key: value for key, value in general.items() if key in self.overridden}
        return ModelOptions(**(general | self.model_tables.get(name, {}) | urgent))


def load_settings(cwd: Path, environ: Mapping[str, str], flags: Mapping[str, Any]) -> Settings:
    """`flags` has the names of LASTING and PER_RUN; None means not given."""
    if not cwd.is_dir():
        raise SetupError(f"{cwd} is not a folder. Give the project's folder as cwd.")
    kinds = LASTING | PER_RUN
    given = {}
    for key, value in flags.items():
        if key not in kinds:
            raise SetupError(f"There is no setting named {key}.{did_you_mean(key, kinds)}")
        if value is not None:
            given[key] = _checked(kinds[key], value, "--" + key.rstrip("_").replace("_", "-"))
    given |= _implied_by(given, cwd, environ)
    environ = dict(environ)
    if "env_file" in given:
        environ = read_env_file(cwd / with_home(given["env_file"], environ)) | environ
    variables = {
        key: _checked(kind, environ[variable], variable)
        for key, kind in LASTING.items()
        if environ.get(variable := f"MINI_AGENT_{key.rstrip('_').upper()}")
    }
    config = _read_config(config_folder(environ) / "config.toml")
    layers = (config, variables, given)
    chosen = config | variables | given
    for key in ADDS_UP:
        chosen[key] = tuple(each for layer in layers for each in layer.get(key, ()))
    for layer in layers:  # the last one that turns the sandbox on or off decides
        is_on, is_off = layer.get("sandbox") or layer.get("confine"), layer.get("no_sandbox")
        if is_on and is_off:
            raise SetupError("--no-sandbox cannot go with --sandbox or confine. Choose one.")
        if is_on or is_off:
            chosen |= {"sandbox": bool(layer.get("sandbox")), "no_sandbox": bool(is_off)}
    if forced := chosen.get("force_model"):
        chosen["model"] = forced
        if given.get("fallback_model"):  # those in the user's file or variable still count
            chosen["fallback_model"] = (config | variables).get("fallback_model", ())
        if "digest_model" in given:
            chosen["digest_model"] = forced
    flagged, overridden = frozenset(given), frozenset(variables | given)
    return Settings(cwd, environ, **chosen, flagged=flagged, overridden=overridden)


def _implied_by(given: Json, cwd: Path, environ: Mapping[str, str]) -> Json:
    """Some flags are another way to give a setting."""
    implied: Json = {}
    for key in ("system_prompt", "append_system_prompt"):
        if file := given.get(f"{key}_file"):
            if given.get(key):
                flag = "--" + key.replace("_", "-")
                raise SetupError(f"{flag} cannot go with {flag}-file. Choose one.")
            implied[key] = read_text(cwd / with_home(file, environ))
    if "agent" in given and (given | implied).get("system_prompt") == "":
        implied["system_prompt"] = None  # the Python SDK sends an empty one unasked
    tokens = 0 if given.get("thinking") == "disabled" else given.get("max_thinking_tokens")
    if tokens == 0 or (tokens and "effort" not in given):
        implied["effort"] = effort_for(tokens)
    return implied


def effort_for(tokens: int) -> str:
    return next((effort for effort, most in THINKING_TOKENS.items() if tokens <= most), "high")


def tracing_for(settings: Settings, secrets: Masks | None = None) -> "Tracing | None":
    if not settings.otel:
        return None
    require_extra("otel", settings.environ)
    from minikit.tracing import Tracing

    return Tracing(settings.environ, secrets)


def read_env_file(path: Path) -> dict[str, str]:
    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    text = read_text(path)
    for binding in parse_stream(io.StringIO(text)):
        source = binding.original.string
        if binding.error or "\0" in source or (binding.key and binding.value is None):
            line = binding.original.line + source[: -len(source.lstrip())].count("\n")
            raise SetupError(f"{path}:{line}: write this line as NAME=value, with quotes closed.")
    return {key: value or "" for key, value in dotenv_values(stream=io.StringIO(text)).items()}


def _read_config(path: Path) -> Json:
    if not path.exists():
        return {}
    config, text = read_toml(path), read_text(path)
    tables = config.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise SetupError(f'{path}: give each model a table of its own, as in [models."NAME"].')
    text = re.sub(r"(?m)^[ \t]*#.*", "", text)  # a key in a comment is not the one at fault
    model_tables = {name: _checked_table(t, path, text, name) for name, t in tables.items()}
    return _checked_table(config, path, text) | {"model_tables": model_tables}


def _checked_table(table: Json, path: Path, text: str, *model: str) -> Json:
    kinds = PER_MODEL if model else LASTING
    keys = {key.rstrip("_"): key for key in kinds}  # by their names in the file
    checked = {}
    for written, value in table.items():
        name, place = written.replace("-", "_"), schema.place_of([*model, written], path, text)
        if not (key := keys.get(name)):
            hint = did_you_mean(name, keys) or f" Known here: {', '.join(keys)}."
            if isinstance(value, dict):
                hint = ' A model\'s table is written [models."NAME"], with the quotes.'
            raise SetupError(f"{place}: there is no setting named {written}.{hint}")
        checked[key] = _checked(kinds[key], value, f"{place}: {written}")
    return checked


def _checked(kind: object, value: object, place: str) -> Any:
    try:
        return schema.checked(kind, value)
    except schema.Fault as fault:
        # A list or a table may hold a URL or a command line with a secret in it.
        is_private = isinstance(value, list | tuple | dict) or kind is PER_MODEL["headers"]
        shown = "" if is_private else f", not {reprlib.repr(value)}"
        raise SetupError(f"{place} takes {fault.wanted}{shown}.{fault.hint}") from None
