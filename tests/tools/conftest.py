"""The built-in server on each transport, behind one small synchronous client."""

import json
import os
import re
import shutil
import sys
from contextlib import contextmanager
from urllib.parse import quote

import pytest
from anyio.from_thread import start_blocking_portal
from tools_site import Site

import core_tools
from typedefs import (
    CALLBACKS_KEY,
    DIFF_KEY,
    HIDDEN_KEY,
    KIND_KEY,
    STATE_KEY,
    SUBJECT_KEY,
    Tool,
    ToolResult,
    text_block,
)


class SdkClient:
    """The official SDK's client, in the shape of `typedefs.Server`."""

    def __init__(self, client):
        self.client = client

    async def list_tools(self):
        return [
            Tool(
                tool.name,
                tool.description,
                tool.input_schema,
                tool.annotations.read_only_hint,
                tuple((tool.meta or {}).get(CALLBACKS_KEY, ())),
                tool.meta[KIND_KEY],
                tool.meta.get(SUBJECT_KEY, ""),
            )
            for tool in (await self.client.list_tools()).tools
        ]

    async def call_tool(self, name, arguments, meta):
        result = await self.client.call_tool(name, arguments, meta=meta)
        blocks = [self.block(content) for content in result.content]
        meta = result.meta or {}
        return ToolResult(
            blocks, result.is_error, meta.get(STATE_KEY, {}), diff=meta.get(DIFF_KEY, "")
        )

    @staticmethod
    def block(content):
        if content.type == "text":
            return text_block(content.text)
        source = {"type": "base64", "media_type": content.mime_type, "data": content.data}
        return {"type": "image", "source": source}

    async def list_resources(self):
        resources = (await self.client.list_resources()).resources
        templates = (await self.client.list_resource_templates()).resource_templates
        return [each.uri for each in resources] + [each.uri_template for each in templates]

    async def read_resource(self, uri, meta):
        result = await self.client.read_resource(uri, meta=meta)
        return [content.text for content in result.contents]


class Conversation:
    """Keeps the server's state as a host does: as JSON, merged entry by entry."""

    def __init__(self, portal, server, folder, home, state=None):
        self.portal, self.server, self.folder, self.home = portal, server, folder, home
        self.state = state or {}
        self.hidden = []

    def another(self):
        return Conversation(self.portal, self.server, self.folder, self.home)

    def restarted(self, finish=False, **environ):
        """The same conversation, resumed on a new server."""
        server = core_tools.CoreTools(self.folder, {"HOME": str(self.home), **environ}, finish)
        return Conversation(self.portal, server, self.folder, self.home, dict(self.state))

    def _request(self, method, *arguments):
        meta = {STATE_KEY: json.loads(json.dumps(self.state)), HIDDEN_KEY: self.hidden}
        reply = self.portal.call(method, *arguments, meta)
        assert meta[STATE_KEY] == self.state, "the server changed the state that it was lent"
        return reply

    def _merge(self, changes):
        merged = self.state | json.loads(json.dumps(changes))
        self.state = {key: value for key, value in merged.items() if value is not None}

    def call(self, name, /, **arguments):
        result = self._request(self.server.call_tool, name, arguments)
        self._merge(result.state)
        return result

    def ok(self, name, /, **arguments):
        result = self.call(name, **arguments)
        assert not result.is_error, result.text
        return result.text

    def error(self, name, /, **arguments):
        result = self.call(name, **arguments)
        assert result.is_error, result.text
        return result.text

    def callback(self, name, /, **arguments):
        return json.loads(self.ok(name, **arguments))

    def resource(self, uri):
        return self._request(self.server.read_resource, uri)

    def preview(self, name, /, **arguments):
        return self.resource(f"preview://{name}/{quote(json.dumps(arguments), safe='')}")

    def offered(self):
        return {tool.name: tool for tool in self.portal.call(self.server.list_tools)}

    def _ask(self, prefix, input):
        texts = self.resource(prefix + quote(input, safe=""))
        if not texts:
            return None
        (output,) = map(json.loads, texts)
        self._merge(output.pop(STATE_KEY, {}))
        return output

    def hook(self, event, **fields):
        return self._ask(f"hook://{event}/", json.dumps(fields))

    def expand(self, line):
        return self._ask("command://expand/", line)

    def attach(self, path):
        return self._ask("attachment://", path)

    def warnings(self):
        return self.hook("UserPromptSubmit").get("systemMessage", "")

    def hide(self, *expressions):
        """Each is for a path from the project folder."""
        self.hidden = [f"{re.escape(str(self.folder))}/{each}" for each in expressions]

    def reminders(self, event="UserPromptSubmit", **fields):
        output = self.hook(event, **fields).get("hookSpecificOutput", {})
        blocks = output.get("additionalContextPre", []) + output.get("additionalContext", [])
        return [block["text"] for block in blocks]

    def put(self, name, content=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def link(self, name, target):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)

    def known(self, name, content):
        """A file that the model has read."""
        path = self.put(name, content)
        self.ok("Read", file_path=name)
        return path


@pytest.fixture(scope="session")
def portal():
    with start_blocking_portal() as running:
        yield running


@pytest.fixture(scope="session")
def shared_site():
    with Site() as running:
        yield running


@pytest.fixture
def site(shared_site):
    shared_site.routes.clear()
    shared_site.requests.clear()
    return shared_site


def environment(home, site):
    # Every server under test searches the local site, so that none can reach the live web.
    return {"HOME": str(home), "PATH": os.environ["PATH"], "MINI_AGENT_SEARCH_URL": site.url("/s")}


@pytest.fixture(scope="session")
def stdio_server(portal, shared_site, tmp_path_factory):
    """One process for all tests, since it takes a second to start."""
    from mcp import Client, StdioServerParameters
    from mcp.types import Implementation

    folder = tmp_path_factory.mktemp("stdio-project").resolve()
    home = tmp_path_factory.mktemp("stdio-home").resolve()
    command = StdioServerParameters(
        command=sys.executable,
        args=[core_tools.__file__],
        cwd=folder,
        env=environment(home, shared_site),
    )
    host = Client(command, cache=None, client_info=Implementation(name="mini-agent", version="1"))
    with portal.wrap_async_context_manager(host) as client:
        portal.call(client.list_tools)  # the list is made once: now, while the folder is empty
        yield SdkClient(client), folder, home


@contextmanager
def conversation(request, transport):
    portal, site = request.getfixturevalue("portal"), request.getfixturevalue("site")
    if transport != "stdio":
        folder, home = request.getfixturevalue("project"), request.getfixturevalue("home")
        environ = environment(home, site) | ({"PATH": ""} if transport == "no-rg" else {})
        yield Conversation(portal, core_tools.CoreTools(folder, environ), folder, home)
        return
    server, folder, home = request.getfixturevalue("stdio_server")
    yield Conversation(portal, server, folder, home)
    portal.call(server.read_resource, "plan-mode://set/false", {})
    for path in [*folder.iterdir(), *home.iterdir()]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


@pytest.fixture(params=["in-process", "stdio"])
def tools(request):
    with conversation(request, request.param) as opened:
        yield opened


@pytest.fixture
def local(request):
    """In process only, for what is slow or has nothing to do with the transport."""
    with conversation(request, "in-process") as opened:
        yield opened


@pytest.fixture(params=["rg", "no-rg", "stdio"])
def searcher(request):
    if request.param == "rg" and not shutil.which("rg"):
        pytest.skip("ripgrep is not installed")
    with conversation(request, request.param) as opened:
        yield opened
