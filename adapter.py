"""Sends our messages to a model and streams its reply back: picks the route, and retries."""

import asyncio
import random

from minikit.models import litellm_route
from minikit.models.client import Connections
from minikit.models.failures import Failure
from minikit.models.formats import anthropic, chat, constrained, responses
from minikit.models.model import Model
from minikit.models.repair import History, Omissions
from minikit.models.reply import Reply
from minikit.models.tokens import estimate_tokens
from typedefs import Emit, Message, ModelError, Notice, Request, Retrying

__all__ = ["Connections", "acompletion"]

MAX_RETRIES = 6
FIRST_DELAY = 0.5
MAX_DELAY = 30.0
MAX_RETRY_AFTER = 300.0  # a longer wait is the user's to decide on

FORMATS = {"anthropic": anthropic, "chat": chat, "responses": responses}


async def acompletion(
    model: Model, request: Request, emit: Emit, connections: Connections
) -> Message:
    """The model's whole reply. Raises ModelError, or ContextFullError for too long a request."""
    max_retries = MAX_RETRIES if model.options.max_retries is None else model.options.max_retries
    omit = Omissions(model, request)
    _warn_of_ignored_variables(model, request, emit)
    history = connections.history(model, request.cache_key)
    model = connections.rate_limits.fit(model, request)
    retries, has_asked_for_less = 0, False
    while True:
        try:
            message = await _attempt(model, request, omit, history, emit, connections)
        except Failure as failure:
            reason = failure.summary(model)
            if left_out := omit.widen(failure):
                emit(Notice(f"Leaving out {left_out}, which {model.name} rejected: {reason}"))
                continue
            if not has_asked_for_less and (
                smaller := connections.rate_limits.learn(model, failure)
            ):
                model, has_asked_for_less = smaller, True
                emit(Notice(f"Asking {model.name} for shorter replies: {reason}"))
                continue
            delay = _delay(failure, retries)
            if not failure.transient or retries >= max_retries or delay > MAX_RETRY_AFTER:
                raise failure.final(model, retries) from None
            retries += 1
            emit(Retrying(reason, retries, max_retries, delay))
            await asyncio.sleep(delay)
        else:
            _warn_if_trimmed(model, request, message, emit)
            return message


async def _attempt(
    model: Model,
    request: Request,
    omit: Omissions,
    history: History,
    emit: Emit,
    connections: Connections,
) -> Message:
    wire = FORMATS[model.api if model.direct else "chat"]  # litellm takes the chat format
    body = (constrained if omit.uses_json_replies else wire).body(model, request, omit, history)
    is_json = omit.uses_json_replies and omit.offered_tools
    reply = (constrained.ConstrainedReply if is_json else Reply)(model, request, emit)
    omit.remove_fields(body)
    if model.is_embedded:
        if model.weights is None:
            raise ModelError(f"{model.name} is not downloaded. Run once with --model {model.name}.")
        engine = connections.engine(model.weights, model.window, model.environ)
        await engine.stream(body, model.timeout, lambda chunk: wire.read(chunk, reply))
    elif model.direct:
        url, headers = wire.url(model), wire.headers(model)
        headers = anthropic.with_betas({**headers, **model.headers}, body)
        await connections.stream(model, url, headers, body, lambda e: wire.read(e, reply))
    else:
        await litellm_route.stream(model, body, omit, reply)
    _warn_of_ollama(model, request, reply, emit)
    return reply.message(omit.record, history.stored_ids)


def _delay(failure: Failure, retries: int) -> float:
    if failure.retry_after is not None:
        return failure.retry_after
    # The jitter keeps sub-agents that failed together from coming back together.
    return min(FIRST_DELAY * 2.0 ** min(retries, 16), MAX_DELAY) * random.uniform(0.75, 1)


def _is_first_request(model: Model, request: Request) -> bool:
    """Of a conversation, to this model."""
    has_replied = any(message.model == model.stored_name for message in request.messages)
    return bool(request.cache_key) and not has_replied


def _warn_of_ignored_variables(model: Model, request: Request, emit: Emit) -> None:
    if model.direct or not _is_first_request(model, request):
        return
    if names := litellm_route.ignored_variables(model):
        emit(
            Notice(
                f"For {model.name}, litellm takes {', '.join(names)} from the process's "
                "environment, which differs from this agent's. Set them there before starting."
            )
        )


def _warn_of_ollama(model: Model, request: Request, reply: Reply, emit: Emit) -> None:
    """It gets here only if it was not recognised at the start."""
    if reply.fingerprint == "fp_ollama" and _is_first_request(model, request):
        emit(
            Notice(
                "This is Ollama's OpenAI-style API, which cuts a prompt to the server's own window "
                f"without saying so. With --model ollama_chat/{model.id} it is told the window."
            )
        )


def _warn_if_trimmed(model: Model, request: Request, message: Message, emit: Emit) -> None:
    """Local servers, Ollama above all, cut a prompt down to their window without saying so."""
    if model.facts or model.is_embedded:
        return
    read, sent = message.usage.total_input, estimate_tokens(request)
    if sent > 4000 and read < 0.4 * sent:
        emit(
            Notice(
                f"{model.name} read {read:,} tokens of about {sent:,}, so its server may be "
                "cutting the prompt. Raise the server's window, or give it with --context-window."
            )
        )
