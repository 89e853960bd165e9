"""Plans, rules, compacting, the model, the terminal and the set-up, in real Chromium."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from web_browser import say, shows

from harness import wait_until
from scripted import Call, Say

pytestmark = pytest.mark.slow


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_plan_a_rule_live_output_the_model_and_compacting(serve, model, tab, cli, project):
    todos = [
        {"content": "Read the code", "status": "completed"},
        {"content": "Run the build", "status": "in_progress"},
    ]
    choices = [{"label": "Red", "description": "warm"}, {"label": "Blue", "description": "cold"}]
    build = "echo Building; until [ -e go ]; do sleep 0.1; done"
    cli.write("build.sh", build)
    model.script(
        Call("AskUserQuestion", questions=[{"question": "Which?", "options": choices}]),
        Call("ExitPlanMode", plan="# Steps\n\n1. Run `build.sh`.\n2. Check **twice**."),
        Say(Call("TodoWrite", todos=todos), Call("Bash", command="sh build.sh")),
        Call("Bash", command="sh build.sh"),
        "Built.",
        "The summary.",
    )
    page = tab(serve("--permission-mode", "manual").address)
    expect(page.locator("#folder")).not_to_be_empty()
    page.select_option("#mode", "plan")
    say(page, "build it")
    page.get_by_label("Blue").check()
    press(page, "Answer")
    shows(page, "twice", ".question strong")
    shows(page, "waiting for you")
    press(page, "Yes")
    shows(page, "sh build.sh", ".question .detail")
    expect(page.locator("#mode")).to_have_value("manual")
    press(page, "Always")
    shows(page, "1 of 2 done", "#todos")
    expect(page.get_by_text("Building")).to_be_visible()
    (project / "go").touch()
    shows(page, "Built.")
    page.click("#model")
    page.get_by_role("combobox", name="Model").fill("claude-haiku-4-5")
    press(page, "Use")
    shows(page, "claude-haiku-4-5", "#model")
    page.click("#compact")
    shows(page, "Compacted", ".compaction")


def test_with_no_model_the_first_screen_says_what_to_do(serve, cli, tab):
    for name in [name for name in cli.env if name.endswith(("_KEY", "_MODEL"))]:
        del cli.env[name]
    page = tab(serve().address)
    shows(page, "API_KEY", "#setup")
    shows(page, "Default mode", "#mode")
    say(page, "hello")
    shows(page, "API_KEY", "#problem")
    expect(page.locator("#entry")).to_have_value("hello")


def test_from_the_terminal_to_the_page_and_back(serve, model, tab, cli, project):
    cli.git("init", "-q")
    held = threading.Event()
    write = Call("Write", file_path=str(project / "new.py"), content="x = 1\n")
    model.script(write, "One.", Say("Two.", pause=held), "Three.", "Four.")
    cli.run("-p", "First", "--permission-mode", "acceptEdits")
    id = cli.transcripts[0].stem
    page = tab(serve().address)
    with ThreadPoolExecutor() as pool:
        terminal = pool.submit(cli.run, "--resume", id, "-p", "Second")
        try:
            wait_until(lambda: "Second" in cli.last.words)
            page.get_by_role("link", name="First").click()
            expect(page.locator("#entry")).to_be_disabled()
            page.click("#changes")
            shows(page, "+x = 1", "dialog")
            page.keyboard.press("Escape")
        finally:
            held.set()
        terminal.result()
    say(page, "Third")
    shows(page, "Three.")
    cli.run("--resume", id, "-p", "Fourth")
    shows(page, "Four.")
    expect(page.locator(".prompt")).to_have_text(["First", "Second", "Third", "Fourth"])
