"""Sends a request through litellm, which speaks to the providers that the direct route does not."""

import ast
import asyncio
import contextlib
import json
import logging
import os
import re
from typing import Any

from minikit.models import chat_format, responses_format
from minikit.models.encoding import encode_body, to_json
from minikit.models.failures import Failure, from_event, from_response
from minikit.models.model import Model
from minikit.models.omissions import Omissions
from minikit.models.reply import Reply
from typedefs import Json


async def stream(model: Model, body: Json, omit: Omissions, reply: Reply) -> None:
    body = json.loads(encode_body(body))  # a plain copy, since litellm may change what it is given
    litellm = await asyncio.to_thread(import_litellm)
    # Through JSON, since litellm alters what it is given, and cannot encode a lone surrogate.
    arguments = {**json.loads(to_json(body)), **_arguments(model, omit)}
    chunks = None
    try:
        async with asyncio.timeout(model.timeout) as silence:
            chunks = await litellm.acompletion(**arguments)
            async for chunk in chunks:
                silence.reschedule(asyncio.get_running_loop().time() + model.timeout)
                chat_format.read(chunk.model_dump(warnings=False), reply)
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
    # litellm makes up a finish reason when a stream ends without one.
    if not (chunks.received_finish_reason or chunks.intermittent_finish_reason):
        reply.stop_reason = ""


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
    litellm.suppress_debug_info = True
    logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)
    return litellm


def _arguments(model: Model, omit: Omissions) -> Json:
    arguments: Json = {
        "model": f"{model.provider}/{model.id}",
        "api_base": model.base_url,
        "api_key": model.key or None,
        "timeout": 2 * model.timeout,  # so that ours comes first
        "num_retries": 0,
        "max_retries": 0,
        "drop_params": True,
    }
    if model.provider in ("anthropic", "openai") and not model.key:
        arguments["api_key"] = "none"  # or litellm would send the one in the environment
    if model.provider == "anthropic" and model.base_url:
        arguments["api_base"] = model.base_url.removesuffix("/v1")
    if model.key_name == "ANTHROPIC_AUTH_TOKEN":
        arguments["extra_headers"] = {"authorization": f"Bearer {model.key}"}
    if model.provider == "ollama_chat":
        arguments["num_ctx"] = model.window  # its own default is small, and it trims to fit
        arguments["extra_body"] = {"truncate": False, "shift": False}  # an error, if it is recent
    if model.api == "responses":
        arguments["model"] = f"openai/responses/{model.id}"
        arguments["reasoning_effort"] = responses_format.reasoning(model, omit) or None
        arguments["extra_body"] = dict(responses_format.STATELESS)
    return arguments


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
    failure = from_response(status, _providers_words(text), headers)
    failure.text += f" {type(error).__name__}"
    return failure


def _providers_words(text: str) -> str:
    """Without the class names that litellm puts first, and its habit of printing bytes as such."""
    text = re.sub(r"^([\w.]+(Error|Exception)( \w+Error)?\s*[:-]\s*)+", "", text)
    if text.startswith(("b'", 'b"')):
        with contextlib.suppress(SyntaxError, ValueError):
            return bytes(ast.literal_eval(text)).decode(errors="replace")
    return text
