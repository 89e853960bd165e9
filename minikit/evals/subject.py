"""The agent under test: how each copy of it is made, and the settings that tell it from others."""

import hashlib
import os
import re
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, cast

import minikit
from mini_agent import Agent, Options, State
from minikit.config.servers import ServerSpec, flag_specs
from minikit.config.settings import Settings, load_settings
from minikit.evals.isolation import TrialFolder
from minikit.evals.tasks import fingerprint
from minikit.models.catalogue import resolve_model
from minikit.models.model import Model
from minikit.report.loading import Keys
from typedefs import Emit, Json, SetupError

DEFAULT_TURNS = 30

# Whatever the user's own settings say, nothing lets a try out of its folder.
CONFINED: Options = {
    "permission_mode": "acceptEdits",
    "sandbox": True,
    "allowed_tools": [],
    "allow_host": [],
    "add_dir": [],
    "mcp_config": [],
}
RECORDED = (
    "system_prompt",
    "append_system_prompt",
    "disallowed_tools",
    "max_turns",
    "max_budget_usd",
    "max_input_tokens",
    "max_seconds",
)


@dataclass(frozen=True)
class Subject:
    settings: Settings  # as seen from the folder that the command was started in
    options: Options

    @classmethod
    def of(cls, flags: Json) -> Self:
        settings = load_settings(Path.cwd(), os.environ, flags)
        options = flags | {
            "env_file": None,  # it is in `settings.environ` by now
            "max_turns": settings.max_turns or DEFAULT_TURNS,
            "mcp": [_from_anywhere(spec) for spec in flag_specs(settings, [])],
        }
        return cls(settings, cast(Options, options) | CONFINED)

    def agent(self, trial: TrialFolder, transcript: Path, on_event: Emit) -> Agent:
        # HOME stays, for the sake of config.toml, the local model and cloud providers' logins.
        environ = {**self.settings.environ, **trial.variables}
        own: Options = {"cwd": trial.project, "environ": environ, "resume": transcript}
        return Agent(**(self.options | own | {"deny_read": trial.masked, "on_event": on_event}))

    def model(self, state: State) -> Model:
        options = self.settings.main_model_options(state.model)
        return resolve_model(state.model, options, self.settings.environ)

    def describe(self, state: State) -> Json:
        """All that must be the same for two tries to be of one run. It holds no secret."""
        model = self.model(state)
        settings = load_settings(self.settings.cwd, self.settings.environ, self.options)
        table = {key: value for key, value in asdict(model.options).items() if value is not None}
        for left_out in ("api_key_env", "headers", "timeout", "max_retries"):
            table.pop(left_out, None)
        described = table | {
            "agent_version": minikit.__version__,
            "prompts": fingerprint(Path(minikit.__file__).parent, ["prompts"]),
            "model": model.name,
            "model_id": model.id,
            "base_url": model.base_url and re.sub(r"(?<=//)[^/]*@|\?.*", "", model.base_url),
            "effort": model.options.effort,
            "context_window": state.context_window,
            "mcp": [_label(spec) for spec in flag_specs(settings, [])],
            **{name: getattr(settings, name) for name in RECORDED},
        }
        return Keys(self.settings).clean_record(described)


def require_servers(state: State) -> None:
    """The agent would go on without a server, and the score would be of another agent."""
    for server in state.servers:
        if server.failure:
            raise SetupError(f"MCP server {server.name} failed: {server.failure}. Check its --mcp.")


def _from_anywhere(spec: ServerSpec) -> str:
    """A server starts in the try's folder, where the user's relative paths mean nothing."""
    words = [os.path.abspath(word) if os.path.isfile(word) else word for word in spec.command]
    return shlex.join(words) or spec.url or "builtin"


def _label(spec: ServerSpec) -> str:
    """A server's address or arguments may hold a secret, and its script may be edited."""
    if spec.transport == "builtin":
        return spec.name
    digest = hashlib.sha256(repr((spec.url, spec.command)).encode())
    for word in filter(os.path.isfile, spec.command[1:] or spec.command):
        digest.update(Path(word).read_bytes())
    return f"{spec.name}#{digest.hexdigest()[:8]}"
