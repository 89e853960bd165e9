"""One table of entries goes through the terminal, the page and an editor."""

import asyncio
import signal
import threading

import pytest
from emulator import Window, pasted
from playwright.sync_api import expect
from test_editor import editing
from web_browser import say

from scripted import Say

pytestmark = pytest.mark.slow

# Each entry, and how the model's request begins for it. None if the entry makes no request.
TABLE = [
    ("plain words", "plain words"),
    ("!touch pasted\n!touch too", "!touch pasted\n!touch too"),
    ("/compact\n/undo", "/compact\n/undo"),
    ("/tmp is full", "/tmp is full"),
    ("/no/such/file is gone", "/no/such/file is gone"),
    ("  !touch typed", None),
    (" /permissions manual", None),
    ("read @a.txt now", "read @a.txt now"),
    ("/init briefly", "Write an AGENTS.md"),
    ("/plan tidy up", "tidy up"),
]


def in_the_terminal(cli, request):
    window = Window(cli)
    for entry, start in TABLE:
        window.enter(pasted(entry), then="\n[tokens: " if start else entry.strip())
    window.leave()


def on_the_page(cli, request):
    page = request.getfixturevalue("tab")(request.getfixturevalue("service").address)
    for count, (entry, _) in enumerate(TABLE, 1):
        say(page, entry)
        expect(page.locator(".prompt, .call, .output:not(:has-text('/plan'))")).to_have_count(count)
        expect(page.locator("#stop")).to_be_hidden()
    expect(page.locator(".reply")).to_have_count(sum(bool(start) for _, start in TABLE))
    expect(page.locator(".prompt").nth(-2)).to_have_text("/init briefly")


def in_an_editor(cli, request):
    async def enter_all():
        async with editing(cli) as editor:
            session = await editor.new(cli.project)
            for entry, _ in TABLE:
                await editor.prompt(session, entry)

    asyncio.run(enter_all())


def test_every_front_makes_the_same_requests(cli, model, request):
    cli.write("a.txt", "the gist")
    model.fallback = lambda seen: "Noted."
    requests = []
    for front in (in_an_editor, in_the_terminal, on_the_page):
        earlier = len(model.requests)
        front(cli, request)
        requests.append([seen.words for seen in model.requests[earlier:]])
        assert sorted(path.name for path in cli.project.iterdir()) == ["a.txt", "typed"]
        assert "the gist" in "".join(cli.last.texts)
        (cli.project / "typed").unlink()
    assert requests[0] == requests[1] == requests[2]
    starts = [start for _, start in TABLE if start]
    for words, start in zip(requests[0], starts, strict=True):
        assert any(text.startswith(start) for text in words)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_terminal_offers_words_that_were_waiting_when_it_ended(cli, model, how):
    held = threading.Event()
    model.script(Say("Working on it.", pause=held))
    window = Window(cli)
    window.at_prompt()
    window.type("Go\r")
    window.until(lambda: model.requests)
    window.type("but gently\r")
    window.until(lambda: list(cli.home.rglob("*.waiting")))
    window.child.kill(how)
    window.child.wait()
    held.set()
    window = Window(cli, "-c")
    window.at_prompt("> but gently")
    assert not list(cli.home.rglob("*.waiting"))
    window.type("\x03")
    window.leave()
