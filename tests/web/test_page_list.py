"""The list of conversations: what it holds, its search, and its keys."""

import json
import os
import threading
import uuid

import pytest
from playwright.sync_api import expect
from test_page import PASTE_AN_IMAGE
from web_browser import say, shows

from minikit.host.transcript.stored import ConversationIndex, sessions_folder
from scripted import Say


def store(folder, prompt, reply="Done."):
    """Writes a transcript of one turn, and gives its path."""
    folder.mkdir(parents=True, exist_ok=True)
    path, parent = folder / f"{uuid.uuid4()}.jsonl", None
    with path.open("w") as file:
        for role, text in (("user", prompt), ("assistant", reply)):
            message = {"role": role, "content": [{"type": "text", "text": text}]}
            line = {"type": role, "uuid": str(uuid.uuid4()), "parentUuid": parent}
            print(json.dumps(line | {"message": message}), file=file)
            parent = line["uuid"]
    return path


def test_a_search_reads_only_the_transcripts_that_have_changed(tmp_path):
    path = store(tmp_path, "Which street?", "Große Allee")
    index = ConversationIndex(tmp_path, folder=tmp_path)

    def finds(query):
        return [info.path for info in index.find(query)] == [path]

    assert finds("GROSSE stree") and finds(f" {path.stem[:8].upper()} ")
    assert not finds("street avenue") and not finds("assistant")
    before = path.stat()
    path.write_text(path.read_text().replace("Allee", "Gasse"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert finds("allee")
    path.write_text(path.read_text() + "\n")
    assert finds("gasse") and not finds("allee")
    path.unlink()
    assert not finds("")


@pytest.mark.slow
def test_300_conversations_are_listed_and_found_by_any_word_or_id(serve, cli, project, tab):
    folder = sessions_folder(project, cli.env)
    oldest = store(folder, "The oldest. " + "Padding. " * 50 + "Aardvark", "Try a zebra & co.")
    others = [store(folder, f"Task {n}") for n in range(299)]
    page = tab(serve().address)
    links = page.locator("#conversations a")
    expect(links).to_have_count(300)
    for query, title in (("aardvark & ZEBRA", "The oldest"), (others[7].stem, "Task 7")):
        page.fill("#search", query)
        expect(links).to_contain_text([title])
        expect(links).to_have_count(1)
    page.fill("#search", "zebra")
    page.press("#search", "Enter")
    shows(page, "Try a zebra")
    assert page.url.endswith(oldest.stem)
    page.fill("#search", "unicorn")
    shows(page, "Nothing has those words", "#conversations")


@pytest.mark.slow
def test_a_conversation_that_begins_with_an_image_alone_is_listed(service, model, tab):
    model.script("A square.", "Black.")
    service.create()  # one that is still empty stays out of the list
    page = tab(service.address)
    expect(page.locator("#entry")).to_be_focused()
    page.locator("#entry").evaluate(PASTE_AN_IMAGE)
    expect(page.locator("#images img")).to_have_count(1)
    say(page, "")
    shows(page, "A square.")
    expect(page.locator("#conversations .name")).to_have_text(["Untitled"])
    say(page, "Which colour?")
    expect(page.locator("#conversations .name")).to_have_text(["Which colour?"])


@pytest.mark.slow
def test_on_a_phone_the_focus_follows_the_list_and_esc_only_closes_it(service, model, tab):
    held = threading.Event()
    model.script(Say("Still going", pause=held))
    page = tab(service.address)
    page.set_viewport_size({"width": 360, "height": 700})
    say(page, "Take your time")
    shows(page, "Take your time", "#conversations")
    keys, sidebar, menu = page.keyboard, page.locator("#sidebar"), page.locator("#menu")
    for is_in_list in (True, False):
        menu.press("Enter")
        expect(page.locator("#new")).to_be_focused()
        if not is_in_list:
            menu.focus()
        keys.press("Escape")
        expect(sidebar).to_be_hidden()
        expect(menu).to_be_focused()

    menu.press("Enter")
    page.locator("#conversations a").press("Enter")
    expect(menu).to_be_focused()
    menu.press("Enter")
    for _ in range(8):
        keys.press("Tab")
        expect(page.locator(":focus")).to_be_visible()
    expect(sidebar).to_be_hidden()
    held.set()
    id = page.url.split("=")[-1]
    assert service.events(id)[-1]["outcome"]["status"] == "done"
