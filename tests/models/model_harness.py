"""A conversation between the adapter and a scripted server, for the tests in this folder."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager
from dataclasses import asdict

import pytest

import adapter
from minikit.models.catalogue import resolve_model
from scripted import ScriptedModel
from typedefs import Message, ModelOptions, Request, Retrying, Tool, Usage, text_block

KEY = "dummy-key-12345"
KEYS = {
    f"{provider}_API_KEY": KEY
    for provider in ("ANTHROPIC", "OPENAI", "GEMINI", "MISTRAL", "DEEPSEEK", "MOONSHOT")
}
CLAUDE, GPT, CHAT, GEMINI = "claude-sonnet-5-5", "gpt-6.2-sol", "gpt-4.1", "gemini/gemini-3.8-flash"
LOCAL = "some-local-model"

# A target is a model's name, with "litellm:" before it to force that route.
DIRECT = [CLAUDE, GPT, CHAT]
TARGETS = [*DIRECT, *(f"litellm:{name}" for name in DIRECT), GEMINI]


def slow(*values):
    """A case that goes through litellm, which takes seconds to import."""
    return pytest.param(*values, marks=pytest.mark.slow)


def cases(targets):
    return [slow(name) if "/" in name or name.startswith("litellm:") else name for name in targets]


every_target = pytest.mark.parametrize("target", cases(TARGETS))


def on_both_routes(*names):
    return pytest.mark.parametrize(
        "target", cases([*names, *(f"litellm:{name}" for name in names)])
    )


READ = Tool(
    "Read",
    "Reads a file.",
    {
        "type": "object",
        "properties": {
            "path": {"type": "string"},
            "limit": {"type": "integer"},
            "tags": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
        },
    },
)
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
NOT_A_PNG = base64.b64encode(b"plain text").decode()


def image(data=PNG):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def blocks(items):
    return [text_block(item) if isinstance(item, str) else item for item in items]


def user(*items):
    return Message("user", blocks(items))


def assistant(*items, **fields):
    return Message("assistant", blocks(items), **fields)


def use(id, name="Read", **input):
    return {"type": "tool_use", "id": id, "name": name, "input": input}


def result(id, *items, **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": blocks(items), **fields}


def stored(message):
    """The message as it would be after an exit and a resume."""
    fields = json.loads(json.dumps(asdict(message), ensure_ascii=False, allow_nan=False).encode())
    return Message(**{**fields, "usage": Usage(**fields["usage"])})


class Talk:
    def __init__(self, server):
        self.server = server
        self.script = server.script
        self.connections = adapter.Connections()
        self.system = "Be brief."
        self.tools = [READ]
        self.cache_key = "conversation-1"
        self.messages = []
        self.events = []
        self.rejections = 0  # how many the test expects

    def switch_to(self, target, environ=KEYS, **options):
        route = {"MINI_AGENT_ROUTE": "litellm"} if target.startswith("litellm:") else {}
        options = ModelOptions(**{"base_url": self.server.url, **options})
        self.model = resolve_model(target.removeprefix("litellm:"), options, {**environ, **route})

    async def ask(self, *items):
        """Adds the user's turn, if there is one, and then the model's reply."""
        self.messages += [user(*items)] if items else []
        request = Request(self.system, list(self.messages), self.tools, self.cache_key)
        reply = await adapter.acompletion(self.model, request, self.events.append, self.connections)
        self.messages.append(stored(reply))
        return reply

    async def answer_calls(self, *more):
        calls = self.messages[-1].calls
        results = [result(call.id, f"result {number}") for number, call in enumerate(calls)]
        return await self.ask(*results, *more)

    @property
    def seen(self):
        return self.server.requests[-1]

    @property
    def sent(self):
        return json.dumps(self.seen.body)

    def emitted(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


async def retry_of(talk):
    """The first Retrying event. The request is cancelled there, rather than waited for."""
    task = asyncio.create_task(talk.ask("Go."))
    while not (talk.emitted(Retrying) or task.done()):
        await asyncio.sleep(0.002)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    return talk.emitted(Retrying)[0]


@asynccontextmanager
async def talking_to(target, window=None, **options):
    with ScriptedModel(window) as server:
        talk = Talk(server)
        talk.switch_to(target, **options)
        server.fallback = lambda seen: "Done."
        try:
            yield talk
        finally:
            await talk.connections.aclose()
        assert len(server.rejected) == talk.rejections, server.rejected
