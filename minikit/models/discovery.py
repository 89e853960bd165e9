"""Asks a server of the user's own what it can tell of a model: its window, and if it calls tools.

Each kind of server has its own address for this. All are tried at once, and most answer 404.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from minikit.common.addresses import is_loopback
from minikit.models.catalogue import UNKNOWN_WINDOW
from minikit.models.client import Connections
from minikit.models.model import Model
from typedefs import Json

OLLAMA_URL = "http://localhost:11434"
ASKED = ("openai", "ollama_chat", "hosted_vllm", "lm_studio")
TIMEOUT = 2.0


class Findings(NamedTuple):
    window: Any = None  # as the server gave it
    tool_calling: bool | None = None
    is_ollama: bool = False
    is_runner: bool = True  # known to run the model itself, and so not a proxy for a paid one


Reader = Callable[[Json, str], Findings]  # takes a server's answer and the model's id


async def discover(model: Model) -> Model:
    """The model with what its server says of it. What the user said stands."""
    url = model.base_url or (OLLAMA_URL if model.provider == "ollama_chat" else None)
    is_known = model.facts or model.options.context_window
    if is_known or url is None or model.provider not in ASKED:
        return model
    root = url.removesuffix("/v1")
    found = await _ask(model, url, root)
    if found is None:
        return model
    model = replace(model, runs_on_server=found.is_runner)
    if type(found.window) is int and found.window > 0:
        model = replace(model, window=found.window)
    if model.options.tool_calling is None and found.tool_calling is not None:
        model = replace(model, tool_calling=found.tool_calling)
    if found.is_ollama and model.base_url:
        # Only its own API takes a window. The other cuts the prompt to a small one, silently.
        model = replace(model, provider="ollama_chat", direct=False, base_url=root)
    if found.is_runner and is_loopback(url) and not model.priced:
        model = model.with_options(input_price=0, output_price=0)
    return model


async def _ask(model: Model, url: str, root: str) -> Findings | None:
    async def ask(read: Reader, address: str, body: Json | None = None) -> Findings | None:
        # A failure, or an answer of another shape, means that this is another kind of server.
        with suppress(Exception):
            client = await connections.client(model, address)
            async with asyncio.timeout(TIMEOUT):
                method, headers = "POST" if body else "GET", model.bearer_headers
                response = await client.request(method, address, headers=headers, json=body)
            return read(response.raise_for_status().json(), model.id)
        return None

    async with aclosing(Connections()) as connections:
        findings = await asyncio.gather(
            ask(_ollama, f"{root}/api/show", {"model": model.id}),
            ask(_llama_server, f"{root}/props"),
            ask(_lm_studio, f"{root}/api/v0/models"),
            ask(_vllm, f"{url}/models"),
        )
    return next(filter(None, findings), None)


def _ollama(shown: Json, id: str) -> Findings:
    info = shown["model_info"]
    trained = info[f"{info['general.architecture']}.context_length"]
    # Memory is taken for the whole window, so the largest possible one is no default.
    chosen = re.search(r"^num_ctx\s+(\d+)", shown.get("parameters", ""), re.MULTILINE)
    window = min(trained, int(chosen[1]) if chosen else UNKNOWN_WINDOW)
    tools = "tools" in shown["capabilities"] if "capabilities" in shown else None
    return Findings(window, tools, is_ollama=True, is_runner="remote_host" not in shown)


def _llama_server(properties: Json, id: str) -> Findings:
    tools = properties.get("chat_template_caps", {}).get("supports_tool_calls")
    if tools is None and properties.get("chat_template"):
        tools = "tool" in properties["chat_template"]
    return Findings(properties["default_generation_settings"]["n_ctx"], tools)


def _lm_studio(listing: Json, id: str) -> Findings:
    [entry] = [entry for entry in listing["data"] if entry["id"] == id and "state" in entry]
    tools = "tool_use" in entry["capabilities"] if "capabilities" in entry else None
    # A model that is loaded on demand may be given far less than its max_context_length.
    return Findings(entry.get("loaded_context_length"), tools)


def _vllm(listing: Json, id: str) -> Findings:
    [entry] = [entry for entry in listing["data"] if entry["id"] == id]
    return Findings(entry["max_model_len"], is_runner=entry.get("owned_by") == "vllm")
