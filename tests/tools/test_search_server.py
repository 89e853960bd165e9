"""The search server, on real files and a real index. Nothing here needs the embedding model."""

import asyncio
import re
import shutil
import socket
import sys

import pytest

from harness import ROOT
from minikit.common.checkout import has_extra
from minikit.servers.search import files, make_server
from minikit.servers.search.passages import passages
from minikit.servers.search.server import SWITCH
from scripted import Call
from typedefs import HIDDEN_KEY, Progress, SetupError

pytestmark = pytest.mark.anyio
slow = pytest.mark.slow
LEAVE = "# Leave\n\nStaff have 25 days of holiday.\n\n# Travel\n\nBook trains early.\n"


@pytest.fixture
def cli(cli):
    cli.env[SWITCH] = "0"
    return cli


@pytest.fixture
async def search(cli):
    async def headings(query, hidden=(), **arguments):
        result = await server.call_tool(
            "Search", {"query": query, **arguments}, {HIDDEN_KEY: hidden}
        )
        return result.text if result.is_error else re.findall(r"(?m)^\S+:\d+-\d+$", result.text)

    headings.events = []
    server = make_server(cli.project, cli.env, False, headings.events.append)
    yield headings
    await server.aclose()


def spans(path, text):
    return [(passage.first, passage.last, passage.title) for passage in passages(path, text)]


def test_passages_follow_the_structure():
    code = "import os\n\n# Why.\n@cache\ndef one():\n    pass\n\nclass Two:\n    def a(self): ...\n"
    assert spans("a.py", code) == [(1, 1, ""), (3, 6, "one"), (8, 9, "Two")]
    method = "    def {}(self):\n" + "        pass\n" * 40
    long = "class Big:\n" + method.format("a") + method.format("b")
    assert spans("a.py", long) == [(1, 1, "Big"), (2, 42, "Big a"), (43, 83, "Big b")]
    document = "# Top\n```\n# code\n```\n## Inner\ntext\n"
    assert spans("a.md", document) == [(1, 4, "Top"), (5, 6, "Top Inner")]
    assert spans("a.log", "line\n" * 70) == [(1, 60, ""), (61, 70, "")]


async def test_it_finds_the_words_of_identifiers_or_nothing(cli, search):
    cli.write("net/a.js", "function parseHTTPReply(raw) {\n  return raw\n}\n")
    cli.write("network.md", "A reply comes later.\n")
    assert await search("where are http replies parsed?") == ["net/a.js:1-3", "network.md:1-1"]
    assert await search("reply", path="net") == ["net/a.js:1-3"]
    assert await search("reply", path="network.md") == ["network.md:1-1"]
    assert len(await search("reply", limit=1)) == 1
    assert await search("kubernetes ingress certificate reply") == []


@slow
@pytest.mark.parametrize(
    "query", ['"', "x AND (", "title:* NEAR(", "'; DROP TABLE files", "\0\ud800"]
)
async def test_a_query_is_only_text(cli, search, query):
    cli.write("a.md", "walrus")
    assert await search(query) == []
    assert await search('"walrus" (*') == ["a.md:1-1"]


@slow
@pytest.mark.parametrize("has_watcher", [True, False])
async def test_the_next_query_sees_each_change(cli, search, monkeypatch, has_watcher):
    if not has_watcher:
        monkeypatch.setattr(files.Watcher, "watch", lambda self, *_: self.close())
    assert await search("walrus") == []
    cli.write("new/deep/a.md", "walrus")
    assert await search("walrus") == ["new/deep/a.md:1-1"]
    (cli.project / "new").rename(cli.project / "moved")
    assert await search("walrus") == ["moved/deep/a.md:1-1"]
    cli.write("moved/deep/a.md", "badger")
    assert (await search("walrus"), await search("badger")) == ([], ["moved/deep/a.md:1-1"])
    cli.write(".gitignore", "deep/\n")
    assert await search("badger") == []
    (cli.project / ".gitignore").unlink()
    assert await search("badger") == ["moved/deep/a.md:1-1"]
    shutil.rmtree(cli.project / "moved")
    assert await search("badger") == []


async def test_denied_files_and_links_never_enter_the_index(cli, search):
    (cli.home / "outside.md").write_text("walrus outsider")
    (cli.project / "link.md").symlink_to(cli.home / "outside.md")
    (cli.project / "linked").symlink_to(cli.home)
    cli.write("vault/key.md", "walrus walrus swordfish")
    cli.write("open.md", "a walrus among other words")
    hidden = [".*/vault"]
    assert await search("walrus", hidden, limit=1) == ["open.md:1-1"]
    assert "hides" in await search("walrus", hidden, path="vault")
    assert "inside the project" in await search("walrus", path="linked")
    stored = list((cli.home / ".cache/mini-agent/search").iterdir())
    assert not any(re.search(b"swordfish|outsider", file.read_bytes()) for file in stored)
    assert {file.stat().st_mode & 0o777 for file in stored} == {0o600}
    assert len(await search("walrus")) == 2
    assert await search("swordfish", hidden) == []


@slow
async def test_progress_is_shown_and_damage_is_mended(cli, search):
    for number in range(250):
        cli.write(f"{number}.md", f"page {number}")
    first = make_server(cli.project, cli.env, False, search.events.append)
    await first.call_tool("Search", {"query": "page"}, {})
    await first.aclose()
    assert search.events[-1] == Progress("Indexing files", 250, 250)
    (file,) = (cli.home / ".cache/mini-agent/search").iterdir()
    file.write_bytes(file.read_bytes()[:4096] + b"junk" * 9000)
    assert await search("page 77", limit=1) == ["77.md:1-1"]
    assert any("damaged" in str(event) for event in search.events)


async def test_the_index_of_a_folder_that_is_gone_is_cleared(cli, search):
    cache = cli.home / ".cache/mini-agent/search"
    for name in ("staying", "leaving"):
        server = make_server(cli.write(f"~/{name}/a.md", name).parent, cli.env, False)
        await server.call_tool("Search", {"query": name}, {})
        await server.aclose()
    shutil.rmtree(cli.home / "leaving")
    (cache / "damaged.sqlite").write_text("junk" * 100)
    assert await search("anything") == []
    stored = b"".join(file.read_bytes() for file in cache.iterdir())
    assert b"staying" in stored and b"leaving" not in stored


def test_a_confined_agent_is_refused(cli):
    with pytest.raises(SetupError, match="confined"):
        make_server(cli.project, cli.env, True)


@slow
@pytest.mark.skipif(not has_extra("embeddings"), reason="needs the embeddings extra")
async def test_a_failed_download_is_one_notice(cli, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    cli.write("leave.md", LEAVE)
    notices = asyncio.Queue()
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        hub = {SWITCH: "1", "HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}"}
        server = make_server(cli.project, cli.env | hub, False, notices.put_nowait)
        before = await server.call_tool("Search", {"query": "holiday"}, {})
        assert "words alone" in (await notices.get()).text
        after = await server.call_tool("Search", {"query": "holiday"}, {})
        await server.aclose()
    assert before == after and after.text.startswith("leave.md:1-3\n") and notices.empty()


@slow
def test_the_flag_adds_it_and_the_rules_reach_it(cli, model):
    cli.write("leave.md", LEAVE)
    cli.write("secret.md", "holiday")
    cli.write(".claude/settings.json", {"permissions": {"deny": ["Read(secret.md)"]}})
    model.script(Call("Search", query="holiday"), "Done.")
    cli.run("--with", "search", "-p", "go")
    assert "leave.md:1-3" in cli.results[0] and "secret.md" not in cli.results[0]


@slow
async def test_it_serves_any_client_over_stdio(cli):
    from mcp import ClientSession, StdioServerParameters, stdio_client

    cli.write("leave.md", LEAVE)
    program = StdioServerParameters(
        command=sys.executable,
        args=["-m", "minikit.servers.search"],
        cwd=cli.project,
        env=cli.env | {"PYTHONPATH": str(ROOT)},
    )
    async with stdio_client(program) as streams, ClientSession(*streams) as client:
        await client.initialize()
        result = await client.call_tool("Search", {"query": "trains"})
    assert result.content[0].text.startswith("leave.md:5-7\n")


def ask_documents(cli):
    cli.write("docs/leave.md", LEAVE)
    cli.command = [sys.executable, str(ROOT / "examples/library/ask_documents.py")]
    return cli.run("docs", "How much vacation?").stdout


def reply(answer, *citations):
    return Call("StructuredOutput", answer=answer, citations=list(citations), next_query="holiday")


@slow
def test_the_example_rewrites_its_query_and_cites(cli, model):
    model.script(reply(""), reply("25 days.", "leave.md:1-3"))
    assert ask_documents(cli) == "25 days.\nSources: leave.md:1-3\n"


@slow
def test_the_example_accepts_no_citation_that_was_not_retrieved(cli, model):
    model.script(reply("30."), reply("30.", "leave.md:5-7"), reply("30.", "leave.md:1-3", "b:1-2"))
    assert ask_documents(cli) == "The evidence is not enough to answer that.\n"
