"""An agent's settings: flags first, then the environment, then config.toml."""

import io
import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minikit.common.files import read_text
from minikit.common.paths import config_folder
from minikit.common.text import did_you_mean
from minikit.config import values
from minikit.config.values import Check
from minikit.models.catalogue import provider_key_names
from typedefs import EFFORTS, Json, ModelOptions, SetupError

PERMISSION_MODES = ("manual", "default", "acceptEdits", "plan", "bypassPermissions")

# What a flag, a MINI_AGENT_ variable or a key of config.toml may set.
LASTING: dict[str, Check] = {
    "model": values.name,
    "digest_model": values.name,
    "base_url": values.name,
    "effort": values.one_of(EFFORTS),
    "mcp": values.names,
    "mcp_config": values.names,
    "allow_callbacks": values.switch,
    "permission_mode": values.one_of(PERMISSION_MODES),
    "allowed_tools": values.names,
    "disallowed_tools": values.names,
    "add_dir": values.names,
    "sandbox": values.switch,
    "system_prompt": values.text,
    "append_system_prompt": values.text,
    "verbose": values.switch,
    "context_window": values.positive_count,
    "max_turns": values.positive_count,
    "max_budget_usd": values.positive_amount,
    "max_input_tokens": values.positive_count,
    "max_seconds": values.positive_amount,
}
# What only a flag may set.
PER_RUN: dict[str, Check] = {
    "resume": values.name,
    "continue_": values.switch,
    "require_finish": values.switch,
    "json_schema": values.schema,
    "fork_session": values.switch,
    "trust": values.switch,
    "execute_tools": values.switch,
    "env_file": values.name,
}
# What a [models."NAME"] table may set.
PER_MODEL: dict[str, Check] = {
    "base_url": values.name,
    "api_key_env": values.name,
    "effort": values.one_of(EFFORTS),
    "timeout": values.positive_amount,
    "max_retries": values.count,
    "temperature": values.amount,
    "context_window": values.positive_count,
    "max_output_tokens": values.positive_count,
    "vision": values.switch,
    "tool_calling": values.switch,
    "input_price": values.amount,
    "output_price": values.amount,
    "cache_read_price": values.amount,
    "cache_write_price": values.amount,
}


@dataclass(frozen=True)
class Settings:
    cwd: Path
    environ: Mapping[str, str] = field(repr=False)  # with the variables of env_file
    model: str | None = None
    digest_model: str | None = None
    base_url: str | None = None
    effort: str | None = None
    mcp: tuple[str, ...] = ("builtin",)
    mcp_config: tuple[str, ...] = ()
    allow_callbacks: bool = False
    permission_mode: str | None = None
    allowed_tools: tuple[str, ...] = ()
    disallowed_tools: tuple[str, ...] = ()
    add_dir: tuple[str, ...] = ()
    sandbox: bool = False
    system_prompt: str | None = None
    append_system_prompt: str | None = None
    verbose: bool = False
    context_window: int | None = None
    max_turns: int | None = None
    max_budget_usd: float | None = None
    max_input_tokens: int | None = None
    max_seconds: float | None = None
    resume: str | None = None
    continue_: bool = False
    require_finish: bool = False
    json_schema: str | None = None
    fork_session: bool = False
    trust: bool = False
    execute_tools: bool = True
    env_file: str | None = None
    model_tables: dict[str, Json] = field(default_factory=dict)
    flagged: frozenset[str] = frozenset()  # the names that a flag set
    overridden: frozenset[str] = frozenset()  # or that a flag or a variable set

    def keys_in(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Those that hold a key to a model: a provider's, or one that a model's table names."""
        own = {table.get("api_key_env") for table in self.model_tables.values()}
        names = provider_key_names(variables) | own
        return {name: value for name, value in variables.items() if name in names}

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
    checks = LASTING | PER_RUN
    given = {}
    for key, value in flags.items():
        if key not in checks:
            raise SetupError(f"There is no setting named {key}.{did_you_mean(key, checks)}")
        if value is not None:
            given[key] = _checked(checks[key], value, "--" + key.replace("_", "-"))
    environ = dict(environ)
    if "env_file" in given:
        environ = read_env_file(cwd / os.path.expanduser(given["env_file"])) | environ
    variables = {
        key: _checked(check, environ[variable], variable)
        for key, check in LASTING.items()
        if environ.get(variable := f"MINI_AGENT_{key.upper()}")
    }
    config = _read_config(config_folder(environ) / "config.toml")
    chosen = config | variables | given
    # A restriction that was set for good must not vanish because one run adds another.
    layers = (config, variables, given)
    chosen["disallowed_tools"] = sum((x.get("disallowed_tools", ()) for x in layers), ())
    flagged, overridden = frozenset(given), frozenset(variables | given)
    return Settings(cwd, environ, **chosen, flagged=flagged, overridden=overridden)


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
    import tomllib

    text = read_text(path)
    try:
        config = tomllib.loads(text)
    except RecursionError:
        raise SetupError(f"{path}: its brackets nest too deeply. Mend the file.") from None
    except ValueError as error:
        found = re.search(r"line (\d+)", str(error))
        line = found[1] if found else len(text.splitlines())
        raise SetupError(f"{path}:{line}: this is not valid TOML: {error}.") from error
    tables = config.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise SetupError(f'{path}: give each model a table of its own, as in [models."NAME"].')
    model_tables = {name: _checked_table(t, PER_MODEL, path, text) for name, t in tables.items()}
    return _checked_table(config, LASTING, path, text) | {"model_tables": model_tables}


def _checked_table(table: Json, checks: dict[str, Check], path: Path, text: str) -> Json:
    checked = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        found = re.search(rf"^[ \t]*\[?.*?\b{re.escape(written)}\b\W*[=\]]", text, re.MULTILINE)
        place = f"{path}:{len(text[: found.end()].splitlines())}" if found else str(path)
        if key not in checks:
            hint = did_you_mean(key, checks) or f" Known here: {', '.join(checks)}."
            if isinstance(value, dict):
                hint = ' A model\'s table is written [models."NAME"], with the quotes.'
            raise SetupError(f"{place}: there is no setting named {written}.{hint}")
        checked[key] = _checked(checks[key], value, f"{place}: {written}")
    return checked


def _checked(check: Check, value: object, place: str) -> Any:
    try:
        return check(value)
    except ValueError as error:
        raise SetupError(f"{place} takes {error}, not {reprlib.repr(value)}.") from None
