"""Sends a request through litellm, which speaks to the providers that the direct route does not."""

import ast
import asyncio
import contextlib
import json
import logging
import os
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from minikit.models.bodies import encode_body
from minikit.models.failures import Failure, from_event, from_response
from minikit.models.formats import chat, responses
from minikit.models.model import (
    ANTHROPIC_HEADERS,
    CUSTOM_HEADERS,
    OPENAI_HEADERS,
    Model,
    find_provider,
    first_set,
)
from minikit.models.omissions import Omissions
from minikit.models.reply import Reply
from typedefs import Emit, Json, Notice, Request

# litellm's arguments for each cloud, and the variables that they stand for.
AWS = {
    "aws_access_key_id": ("AWS_ACCESS_KEY_ID",),
    "aws_secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "aws_session_token": ("AWS_SESSION_TOKEN",),
    "aws_profile_name": ("AWS_PROFILE_NAME", "AWS_PROFILE"),
    "aws_role_name": ("AWS_ROLE_NAME",),
    "aws_session_name": ("AWS_SESSION_NAME",),
    "aws_web_identity_token": ("AWS_WEB_IDENTITY_TOKEN",),
    "aws_external_id": ("AWS_EXTERNAL_ID",),
    "aws_region_name": ("AWS_REGION_NAME", "AWS_REGION", "AWS_DEFAULT_REGION"),
    "aws_sts_endpoint": ("AWS_STS_ENDPOINT",),
    "aws_bedrock_runtime_endpoint": ("AWS_BEDROCK_RUNTIME_ENDPOINT",),
}
AZURE = {
    "api_version": ("AZURE_API_VERSION",),
    "azure_ad_token": ("AZURE_AD_TOKEN",),
    "tenant_id": ("AZURE_TENANT_ID",),
    "client_id": ("AZURE_CLIENT_ID",),
    "client_secret": ("AZURE_CLIENT_SECRET",),
    "azure_username": ("AZURE_USERNAME",),
    "azure_password": ("AZURE_PASSWORD",),
    "azure_scope": ("AZURE_SCOPE",),
}
VERTEX = {
    "vertex_credentials": ("VERTEXAI_CREDENTIALS", "GOOGLE_APPLICATION_CREDENTIALS"),
    "vertex_project": ("VERTEXAI_PROJECT", "GOOGLE_CLOUD_PROJECT"),
    "vertex_location": ("VERTEXAI_LOCATION", "VERTEX_LOCATION"),
}
CLOUDS: dict[str, Mapping[str, tuple[str, ...]]] = {
    "bedrock": AWS,
    "sagemaker": AWS,
    "azure": AZURE,
    "azure_ai": AZURE,
    "vertex_ai": VERTEX,
}
GOOGLE = ("gemini", "vertex_ai")
CREDENTIAL = r"KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS|PROFILE|ROLE"
NETWORK = r"(?i:(https?|all|no)_proxy)$|SSL_"

_REASONS_GIVEN: ContextVar[list[str]] = ContextVar("reasons_given")


class _ReasonTable(dict[str, Any]):
    """litellm's own table, which turns an error or an unknown reason into "stop". We listen in."""

    def get(self, reason: str, default: Any = None) -> Any:
        if reason not in ("stop", "tool_calls"):  # it looks its own answers up again
            _REASONS_GIVEN.get([]).append(reason)
        return super().get(reason, default)


async def stream(model: Model, body: Json, omit: Omissions, reply: Reply) -> None:
    litellm = await asyncio.to_thread(import_litellm)
    # The body is copied, since litellm alters what it is given and cannot encode a lone surrogate.
    arguments = {**json.loads(encode_body(body)), **_arguments(model, omit)}
    chunks = None
    reasons: list[str] = []
    _REASONS_GIVEN.set(reasons)
    try:
        async with asyncio.timeout(model.timeout) as silence:
            chunks = await litellm.acompletion(**arguments)
            async for chunk in chunks:
                silence.reschedule(asyncio.get_running_loop().time() + model.timeout)
                chat.read(chunk.model_dump(warnings=False), reply)
    except TimeoutError:
        raise Failure(f"The provider sent nothing for {model.timeout:g} seconds") from None
    except Failure:
        raise
    except Exception as error:  # litellm passes on the exceptions of many libraries
        raise _failure(error) from error
    finally:
        if chunks is not None:
            with contextlib.suppress(Exception):
                await chunks.aclose()
    # litellm says "stop" even if no reason came.
    received = chunks.received_finish_reason or chunks.intermittent_finish_reason
    if not received:
        reply.stop_reason = ""
    elif reply.stop_reason == "end_turn":
        reply.finish(reasons[-1] if reasons else received)


def import_litellm() -> Any:
    # litellm takes these only from the environment. The first stops its downloads, and is read
    # again at each call. The second stops it loading a .env file, and matters only at import.
    os.environ["LITELLM_OFFLINE_MODE"] = "true"
    mode_was_set = "LITELLM_MODE" in os.environ
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    try:
        import litellm
    finally:
        if not mode_was_set:
            os.environ.pop("LITELLM_MODE", None)
    helpers = vars(litellm.litellm_core_utils.core_helpers)
    helpers["_FINISH_REASON_MAP"] = _ReasonTable(helpers.get("_FINISH_REASON_MAP", {}))
    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)
    return litellm


def _arguments(model: Model, omit: Omissions) -> Json:
    arguments: Json = {
        "model": f"{model.provider}/{model.id}",
        "api_key": model.key or None,
        "timeout": 2 * model.timeout,  # so that ours comes first
        "num_retries": 0,
        "max_retries": 0,
        "drop_params": True,
        **_from_environ(model),
    }
    if model.base_url:
        added_by_litellm = "/v1" if model.provider == "anthropic" else ""
        arguments["api_base"] = model.base_url.removesuffix(added_by_litellm)
    if not model.key and _needs_dummy_key(model):
        arguments["api_key"] = "none"
    headers = model.bearer_headers if model.key_name == "ANTHROPIC_AUTH_TOKEN" else model.headers
    if headers:
        arguments["extra_headers"] = dict(headers)
    if model.provider == "ollama_chat":
        arguments["num_ctx"] = model.window  # its own default is small, and it trims to fit
        arguments["extra_body"] = {"truncate": False, "shift": False}  # an error, if it is recent
    # Gemini sends its thoughts only if asked. An effort asks too, and older models refuse without.
    thinks_unasked = re.match(r"gemini-(?![12]\.)", model.id) and model.effort is None
    if thinks_unasked and model.provider in GOOGLE and model.facts.get("supports_reasoning"):
        arguments["thinking"] = {"type": "enabled"}
    if model.api == "responses":
        arguments["model"] = f"{model.provider}/responses/{model.id}"
        arguments["reasoning_effort"] = responses.reasoning(model, omit) or None
        arguments["extra_body"] = dict(responses.STATELESS)
    return arguments


def _variables(model: Model) -> dict[str, tuple[str, ...]]:
    """By litellm's argument, the variables that it reads from the process when it has none."""
    variables = dict(CLOUDS.get(model.provider, {}))
    if variables and not model.key:
        variables["api_key"] = find_provider(model.provider).keys
    if not model.base_url:
        usual = f"{model.provider.removesuffix('_chat').upper()}_API_BASE"
        variables["api_base"] = (*find_provider(model.provider).urls, usual)
    return variables


def _value(names: tuple[str, ...], environ: Mapping[str, str]) -> str | None:
    name = first_set(names, environ)
    return environ[name] if name else None


def _from_environ(model: Model) -> Json:
    """Arguments for whatever litellm would not find in the process's environment."""
    arguments = {}
    for argument, names in _variables(model).items():
        own, ambient = _value(names, model.environ), first_set(names, os.environ)
        # It does not read every provider's address, and must not pass by the user's gateway.
        if own and (argument == "api_base" or own != _value(names, os.environ)):
            arguments[argument] = own
        elif ambient and not own and not model.key and re.search(CREDENTIAL, ambient):
            raise Failure(
                f"litellm would use the process's {ambient}, which is not this agent's. "
                "Give the agent its own, or unset it in the process",
                permanent=True,
            )
    return arguments


def _needs_dummy_key(model: Model) -> bool:
    """Given no key, litellm looks in the process's environment, under many names."""
    if model.provider in ("anthropic", "openai"):
        return True
    others = (name for name, value in os.environ.items() if model.environ.get(name) != value)
    return model.provider not in CLOUDS and any(re.search(CREDENTIAL, name) for name in others)


def warn_of_ignored_variables(model: Model, request: Request, emit: Emit) -> None:
    """Names, once, those in which the agent differs from the process and that no argument takes."""
    has_replied = any(message.model == model.stored_name for message in request.messages)
    if has_replied or not request.cache_key:
        return
    variables = _variables(model).values()
    carried = {name for names in variables if first_set(names, model.environ) for name in names}
    provider = find_provider(model.provider)
    carried.update(provider.keys, [model.key_name], provider.urls if model.base_url else ())
    headers = (CUSTOM_HEADERS, *ANTHROPIC_HEADERS, *OPENAI_HEADERS)
    carried.update(name for name in headers if model.environ.get(name))
    prefixes = {name.partition("_")[0] for names in variables for name in names}
    prefixes.add(model.provider.partition("_")[0].upper())
    relevant = re.compile(rf"{NETWORK}|({'|'.join(prefixes)})_")
    others = sorted(filter(relevant.match, {*model.environ, *os.environ} - carried))
    if ignored := [name for name in others if model.environ.get(name) != os.environ.get(name)]:
        text = (
            f"For {model.name}, litellm takes {', '.join(ignored)} from the process's "
            "environment, which differs from this agent's. Set them there before starting."
        )
        emit(Notice(text))


def _failure(error: Exception) -> Failure:
    if original := getattr(error, "original_exception", None):  # it came in the stream
        if isinstance(event := getattr(error.__context__, "body", None), dict):
            return from_event(event)
        error = original
    status = getattr(error, "status_code", None)
    text = str(getattr(error, "message", error))
    if not isinstance(status, int):
        return Failure(f"{type(error).__name__} in litellm: {text}", permanent=True)
    response = getattr(error, "response", None)
    headers = getattr(error, "litellm_response_headers", None) or getattr(response, "headers", {})
    codes = f"{type(error).__name__} {getattr(error, 'code', '')}"
    return from_response(status, _providers_words(text), headers, codes)


def _providers_words(text: str) -> str:
    """litellm puts class names before them, and prints bytes as Python does."""
    text = re.sub(r"^([\w.]+(Error|Exception)( \w+Error)?\s*[:-]\s*)+", "", text)
    if text.startswith(("b'", 'b"')):
        with contextlib.suppress(SyntaxError, ValueError):
            return bytes(ast.literal_eval(text)).decode(errors="replace")
    return text
