"""The page keeps every word and every choice, in real Chromium."""

import signal
import threading

import pytest
from PIL import Image
from playwright.sync_api import expect
from web_browser import say, shows

from harness import wait_until
from scripted import Call, Say

pytestmark = pytest.mark.slow


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def is_idle(page):
    expect(page.locator("#stop")).to_be_hidden()


def test_a_card_takes_no_answer_until_it_could_be_read(serve, model, tab, project):
    model.script(Say(Call("Bash", command="touch one"), Call("Bash", command="touch two")), "Done.")
    page = tab(serve("--permission-mode", "manual").address)
    page.clock.install()
    say(page, "Go")
    expect(button(page, "Yes")).to_be_enabled()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 20)
    button(page, "Yes").click()
    shows(page, "touch two", ".question")
    button(page, "Yes").click(force=True)
    page.clock.resume()
    button(page, "No").click()
    shows(page, "Done.")
    assert [path.name for path in project.iterdir()] == ["one"]
    expect(page.locator(".status")).to_have_text(["done", "refused"])


def test_words_in_a_card_are_never_lost_and_never_offered_twice(serve, model, tab, cli):
    choices = [{"label": "Red", "description": "warm"}, {"label": "Blue", "description": "cold"}]
    model.script(
        Call("AskUserQuestion", questions=[{"question": "Which?", "options": choices}]),
        Call("ExitPlanMode", plan="Paint it **twice**."),
        Call("Bash", command="touch one"),
    )
    page = tab(serve("--permission-mode", "manual").address)
    say(page, "/plan paint it")
    page.get_by_label("Your own answer").fill("but pale")
    page.keyboard.press("Escape")
    page.reload()
    expect(page.get_by_label("Your own answer")).to_have_value("but pale")
    page.get_by_label("Blue").check()
    button(page, "Answer").click()
    page.get_by_label("What to do instead").fill("and be quick")
    button(page, "Yes").click()
    shows(page, "touch one", ".question")
    assert "Blue, but pale" in cli.results[0] and cli.last.words[-1] == "and be quick"
    expect(page.locator(".call .plan strong")).to_be_visible()
    page.get_by_label("What to do instead").fill("half a thought")
    page.click("#stop")
    expect(page.locator("#entry")).to_have_value("half a thought")
    page.reload()
    expect(page.locator(".status")).to_have_text(["done", "approved", "not run"])
    expect(page.locator("#entry")).to_have_value("half a thought")


def test_waiting_words_return_to_the_box_after_a_stop_or_a_kill(service, model, tab, home):
    held = threading.Event()
    model.script(Say("One", pause=held), Say("Two", pause=held), "Three.")
    Image.new("RGB", (8, 8)).save(home / "dot.png")
    page = tab(service.address)
    say(page, "Go")
    shows(page, "One")
    with page.expect_file_chooser() as chooser:
        page.click("#attach")
    chooser.value.set_files(home / "dot.png")
    expect(page.locator("#images img")).to_have_count(1)
    say(page, "like this")
    shows(page, "like this", "#waiting")
    page.click("#stop")
    expect(page.locator("#entry")).to_have_value("like this")
    expect(page.locator("#images img")).to_have_count(1)
    expect(page.locator("#waiting li")).to_have_count(0)

    page.press("#entry", "Enter")
    shows(page, "Two")
    say(page, "not that")
    shows(page, "not that", "#waiting")
    service.stop(signal.SIGKILL)
    held.set()
    service.start()
    page.click("#take-back")
    expect(page.locator("#entry")).to_have_value("not that")
    page.press("#entry", "Enter")
    shows(page, "Three.")
    assert service.cli.last.words == ["Go", "like this", "not that"]


def test_clear_keeps_the_model_and_no_mode_widens(serve, model, tab, cli):
    model.fallback = lambda seen: "Noted."
    cli.run("-p", "Think", "--permission-mode", "plan")
    id = cli.transcripts[0].stem
    service = serve("--permission-mode", "acceptEdits")
    page = tab(f"{service.address}&c={id}")
    expect(page.locator("#mode")).to_have_value("plan")
    say(page, "More")
    expect(page.locator(".reply")).to_have_count(2)
    is_idle(page)
    assert service.get(id).json()["permission_mode"] == "plan"
    for entry in ("/permissions manual", "/model claude-haiku-4-5", "/plan on"):
        say(page, entry)
        shows(page, entry)
    say(page, "/clear")
    expect(page.locator("#welcome")).to_be_visible()
    shows(page, "claude-haiku-4-5", "#model")
    expect(page.locator("#mode")).to_have_value("plan")
    say(page, "/plan off")
    expect(page.locator("#mode")).to_have_value("manual")


def test_undo_names_its_turn_and_the_cost_never_falls(service, model, tab):
    model.fallback = lambda seen: Say("Noted.", usage={"input_tokens": 50_000})
    first = tab(service.address)
    say(first, "One")
    shows(first, "Noted.")
    is_idle(first)
    first.click("#undo")
    shows(first, "One", "dialog")
    second = tab(first.url)
    say(second, "Two")
    expect(second.locator(".reply")).to_have_count(2)
    is_idle(second)
    button(first, "Undo it").click()
    shows(first, "has moved on", "#problem")
    expect(first.locator(".prompt:visible")).to_have_text(["One", "Two"])

    first.click("#compact")
    shows(first, "became", ".compaction")
    say(first, "Three")
    expect(first.locator(".reply")).to_have_count(3)
    is_idle(first)
    compacted = first.locator(".compaction").inner_text()
    say(first, "/undo")
    shows(first, "Took back: Three")
    expect(first.locator(".compaction")).to_have_text(compacted)
    service.stop(signal.SIGKILL)
    service.start()
    first.reload()
    shows(first, "$0.40", "#usage")
    say(first, "/cost")
    shows(first, "$0.4001: 200,000 in")


def test_a_long_command_is_live_and_is_kept(service, tab):
    page = tab(service.address)
    say(page, r"!printf 'at %s\r' 1 2; seq 20; exit 3")
    shows(page, "exit code 3", ".status")
    is_idle(page)
    say(page, r"!printf 'step %s\r' 1 2; sleep 1000")
    expect(page.locator(".live")).to_have_text("step 2")
    page.reload()
    expect(page.locator(".live")).to_have_text("step 2")
    page.click("#stop")
    expect(page.locator(".status")).to_have_text(["exit code 3", "stopped"])
    page.reload()
    shows(page, "step 2")
    expect(page.locator("#entry")).to_have_value("")


def test_a_command_that_is_stopped_with_words_waiting_has_one_card(service, tab):
    page = tab(service.address)
    say(page, "!echo begun; sleep 1000")
    shows(page, "begun", ".live")
    say(page, "Then this")
    shows(page, "Then this", "#waiting")
    page.click("#stop")
    expect(page.locator("#entry")).to_have_value("Then this")
    for _ in ("live", "reloaded"):
        shows(page, "Interrupted before it finished")
        expect(page.locator(".status")).to_have_text(["stopped"])
        page.reload()


def test_with_no_key_a_conversation_is_read_and_a_message_stays_in_the_box(serve, model, tab, cli):
    model.script("Long ago.")
    cli.run("-p", "Hello")
    id = cli.transcripts[0].stem
    cli.env = {name: cli.env[name] for name in ("HOME", "PATH", "LANG", "MINI_AGENT_MODEL")}
    page = tab(f"{serve().address}&c={id}")
    shows(page, "Long ago.")
    say(page, "Again")
    shows(page, "API_KEY", "#problem")
    expect(page.locator("#entry")).to_have_value("Again")


def test_a_message_is_stored_before_the_agent_has_started(service, model, cli):
    hook = {"hooks": [{"type": "command", "command": "until [ -e go ]; do sleep 0.1; done"}]}
    cli.set_up("~/.claude/settings.json", hooks={"SessionStart": [hook]})
    model.script("Noted.")
    id = service.create()
    service.send(id, "Early")
    service.stop(signal.SIGKILL)
    cli.write("go", "")
    service.start()
    assert service.get(id).json()["waiting"] == ["Early"]
    service.post(id, "resume")
    wait_until(lambda: model.requests)
    assert cli.last.words == ["Early"]


def test_words_that_arrived_are_not_offered_again_if_the_reply_is_lost(service, model, tab):
    model.script("First.", "Second.")
    page = tab(service.address)
    say(page, "again")
    shows(page, "First.")
    page.route("**/commands", lambda route: route.abort(), times=1)
    say(page, "again")
    expect(page.locator("#entry")).to_have_value("again")
    page.reload()
    shows(page, "First.")
    expect(page.locator("#entry")).to_have_value("again")

    def lose_reply(route):
        route.fetch()
        route.abort()

    page.route("**/commands", lose_reply, times=1)
    say(page, "again")
    shows(page, "Second.")
    page.reload()
    shows(page, "Second.")
    expect(page.locator("#entry")).to_have_value("")
