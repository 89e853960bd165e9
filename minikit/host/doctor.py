"""What `--doctor` prints. It starts the servers, but fires no hook and calls no model."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from minikit import __version__
from minikit.common.figures import counted
from minikit.common.paths import config_folder
from minikit.common.secrets import hide_values, safe_message, secrets_in_variables
from minikit.host.hook_servers import CommandHooks
from minikit.host.options import Options
from minikit.host.parts import Parts
from minikit.models.model import Model
from minikit.prompts import prompt
from typedefs import Diagnosis, Event, Notice, SetupError, Usage

SETUP_REPORT = "setup://report"
# It stands in where no model is set up, so that the rest can still be looked at.
ANY_MODEL: Options = {
    "force_model": "openai/none",
    "digest_model": "openai/none",
    "fallback_model": (),
    "base_url": "http://none.invalid",
}


async def examine(assemble: Callable[[Options], Parts], options: Options) -> Diagnosis:
    notices: list[str] = []

    def note(event: Event) -> None:
        if isinstance(event, Notice):
            notices.append(event.text)

    options = options | {"on_event": note}
    try:
        parts, has_model = assemble(options.copy()), True
    except SetupError as error:
        model, has_model = [f"None: {error}"], False
        try:
            parts = assemble(options | ANY_MODEL)
        except SetupError:  # which may be about the stand-in
            raise error from None
    try:
        workspace, project = parts.workspace, parts.workspace.project
        await workspace.open()
        try:  # only now is it known whether a project's apiKeyHelper counts
            parts.models.use_key_helper(project.key_helper)
        except SetupError as error:
            model, has_model = [f"None: {error}"], False
        if has_model:
            model = list(_model(parts.models.main))
            model += [f"It falls back on {other.name}." for other in parts.models.fallbacks]
        CommandHooks(workspace, parts.emit)  # it names any that it skips
        try:
            await parts.servers.connect(project.servers, {}, workspace.permissions.hidden)
        except SetupError as error:
            notices.append(str(error))
        loaded, ignored = await _project_files(parts)
        variables = (parts.settings.environ, *project.variables_named)
        secrets = [text for each in variables for text in secrets_in_variables(each)]
        notices = [safe_message(text, secrets) for text in notices]
        untrusted = [f"{row}: not trusted yet" for row in _settings_files(parts, counts=False)]
        plugins = [f"plugin {plugin.name}: {plugin.root}" for plugin in project.plugins]
        sections = {
            "Model": model,
            "Sandbox": [*await _sandbox(parts), f"The mode is {workspace.permissions.mode}."],
            "Servers": [safe_message(row, secrets) for row in _servers(parts)],
            "Loaded": [*_settings(parts), *plugins, *loaded],
            "Ignored, or worth knowing": [*untrusted, *_not_run(parts), *ignored, *notices],
        }
    finally:
        await parts.close()
    lines = [f"mini-agent {__version__} in {parts.settings.cwd}"]
    for title, rows in sections.items():
        lines += ["", title, *(f"  {row}" for row in dict.fromkeys(rows or ["Nothing."]))]
    return Diagnosis.of(hide_values("\n".join(lines), secrets), has_model)


def _model(model: Model) -> Iterator[str]:
    route = "directly" if model.direct else "through litellm"
    server = urlsplit(model.base_url or "").netloc.rpartition("@")[2] or model.provider
    place = "run on this machine" if model.is_embedded else f"{route} at {server}"
    yield f"{model.name}, {place}"
    if model.takes_after:
        yield f"The catalogue does not know it, so it takes after {model.takes_after}."
    else:
        yield "The catalogue knows it." if model.facts else "The catalogue does not know it."
    yield f"Window {model.window:,} tokens, replies up to {model.max_output_tokens:,}."
    yield f"Images: {'yes' if model.vision else 'no'}. Effort: {model.effort or 'its default'}."
    price_in, price_out = model.cost(Usage(1000)), model.cost(Usage(0, 1000))
    if price_in is not None and price_out is not None:
        yield f"${1000 * price_in:g} in and ${1000 * price_out:g} out, for a million tokens."
    elif model.priced:
        yield "Its price comes with each reply."
    else:
        yield "Its price is unknown."
    yield (
        f"The key is in {model.key_origin}." if model.key or model.key_source else "No key is sent."
    )


async def _sandbox(parts: Parts) -> list[str]:
    shell = parts.workspace.shell
    backend = await shell.sandbox()
    await parts.workspace.gate.has_sandbox()  # which settles the mode
    if sys.platform != "linux":
        return ["There is none on this system, so commands ask."]
    lines = [f"{backend} works." if backend else "None works here."]
    if not shell.has_namespaces:
        lines += _cure_for_namespaces().splitlines()
    if not backend:
        return [*lines, prompt("doctor/landlock")]
    if not shell.has_listener:
        lines.append(prompt("doctor/listener"))
    home = shell.view(parts.workspace.permissions.confinement()).home
    return [*lines, f"The commands' own home and /tmp are in {home.folder}."]


def _cure_for_namespaces() -> str:
    def is_set(name: str, *values: str) -> bool:
        path = Path("/proc/sys", name.replace(".", "/"))
        return os.access(path, os.R_OK) and path.read_text().strip() in values

    if is_set("kernel.apparmor_restrict_unprivileged_userns", "1"):
        return prompt("doctor/apparmor")
    if is_set("kernel.unprivileged_userns_clone", "0"):
        return prompt("doctor/sysctl", line="kernel.unprivileged_userns_clone = 1")
    if is_set("user.max_user_namespaces", "0"):
        return prompt("doctor/sysctl", line="user.max_user_namespaces = 10000")
    is_container = any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
    return prompt("doctor/container" if is_container else "doctor/otherwise")


def _servers(parts: Parts) -> Iterator[str]:
    for server in parts.servers.states():
        detail = server.failure or counted(len(server.tools), "tool")
        yield f"{server.name}: {server.status}, {detail}"


def _settings(parts: Parts) -> Iterator[str]:
    """It gives only names and counts, since a value may be a secret."""
    settings = parts.settings
    if (config := config_folder(settings.environ) / "config.toml").exists():
        yield f"settings: {config}"
    if variables := sorted(name for name in settings.environ if name.startswith("MINI_AGENT_")):
        yield f"variables: {', '.join(variables)}"
    yield from (f"settings: {row}" for row in _settings_files(parts, counts=True))


def _settings_files(parts: Parts, *, counts: bool) -> Iterator[str]:
    """Each file, with how many entries of each kind it has that count, or that do not."""
    entries = parts.workspace.project.all_entries(counts=counts)
    for source in dict.fromkeys(entry.source for entry in entries):
        kinds = Counter(entry.kind for entry in entries if entry.source == source)
        yield f"{source} ({', '.join(f'{kind}: {number}' for kind, number in kinds.items())})"


def _not_run(parts: Parts) -> Iterator[str]:
    project = parts.workspace.project
    for plugin in project.plugins:
        names = list(plugin.not_run())
        for entry in project.entries("hook"):
            if entry.plugin is plugin and "command" not in entry.value:
                names.append(f"its {entry.value.get('type')} hook for {entry.value['event']}")
        for path, keys in project.ignored_in_plugins.items():
            names += keys if path.is_relative_to(plugin.root) else []
        if names:
            yield f"plugin {plugin.name}: these have no effect here: {', '.join(names)}"


async def _project_files(parts: Parts) -> tuple[list[str], list[str]]:
    loaded, ignored = [], []
    for handle in parts.servers.named:
        if handle.spec.transport == "builtin" and handle.lists(SETUP_REPORT):
            [text] = await handle.read(SETUP_REPORT, handle.meta({}))
            report = json.loads(text)
            for each in report["loaded"]:
                name = "" if each["kind"] in ("instructions", "rule") else f" {each['name']}"
                loaded.append(f"{each['kind']}{name}: {each['path']}")
            ignored += [f"{each['path']}: {each['reason']}" for each in report["ignored"]]
    return loaded, ignored
