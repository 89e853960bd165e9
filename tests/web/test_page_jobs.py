"""The jobs' page in real Chromium, against the real service and the scripted model."""

import json
import signal
import threading

import pytest
from playwright.sync_api import expect
from web_browser import HOSTILE, shows

from scripted import Call, Say

pytestmark = pytest.mark.slow


def open_jobs(tab, service):
    page = tab(service.address)
    expect(page.locator("#folder")).not_to_be_empty()
    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("[name=task]")).to_be_focused()
    return page


def test_both_pages_sign_in_and_have_the_search_shortcut(service, tab):
    page = tab(f"{service.url}/jobs")
    page.get_by_label("Token", exact=True).fill(service.token)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    for address in (f"{service.url}/jobs", service.url):
        page.goto(address)
        expect(page.locator("textarea:focus")).to_be_visible()
        page.keyboard.press("Control+k")
        expect(page.locator("#search")).to_be_focused()


def lose_the_answer(route):
    route.fetch()
    route.abort()


def test_a_job_is_submitted_once_answered_and_gives_its_patch(serve, model, tab, project):
    made = str(project / "made.txt")
    model.script(Call("Write", file_path=made, content=f"{HOSTILE}\n"), "All **done**.")
    service = serve("--permission-mode", "manual")
    page = open_jobs(tab, service)
    page.fill("[name=task]", HOSTILE)
    page.check("[name=attended]")
    submit = page.get_by_role("button", name="Submit")
    page.route("**/api/jobs", lose_the_answer)
    submit.click()
    shows(page, "try again", "#refusal")
    page.unroute("**/api/jobs")
    page.reload()
    expect(page.locator("[name=task]")).to_have_value(HOSTILE)
    submit.dblclick()

    shows(page, "Needs you", "#jobs")
    page.reload()
    shows(page, HOSTILE, ".question .detail")
    page.get_by_role("button", name="Yes").click()
    shows(page, "Done", "#standing")
    shows(page, "done", ".reply strong")
    expect(page.locator(".call summary code")).to_have_text("made.txt")
    expect(page.locator(".question")).to_have_count(0)
    for part in (".prompt", ".call", "#title", "#jobs"):
        shows(page, "<img src=x", part)
    assert len(service.http.get("/api/jobs").json()["jobs"]) == 1

    page.click("#changes")
    shows(page, HOSTILE, "#panel .diff")
    expect(page.locator(":is(main, #jobs, #panel) :is(img, script)")).to_have_count(0)
    page.keyboard.press("Escape")
    with page.expect_download() as download:
        page.click("#download")
    assert not (project / "made.txt").exists()
    service.cli.git("apply", download.value.path())
    assert (project / "made.txt").read_text() == f"{HOSTILE}\n"

    with page.context.expect_page() as report:
        page.click("#report")
    shows(report.value.frame_locator("iframe"), "All done.", "body")


def test_the_keyboard_alone_submits_and_cancels_and_mistakes_say_what_to_do(service, model, tab):
    held = threading.Event()
    model.script(Say("Still **going**", pause=held))
    page = open_jobs(tab, service)
    page.set_viewport_size({"width": 360, "height": 700})
    keys = page.keyboard
    keys.press("Control+Enter")
    shows(page, "Describe what is to be done", "#refusal")
    keys.type("take your time")
    keys.press("Control+Enter")
    shows(page, "Still")
    shows(page, "Running", "#standing")
    assert page.evaluate("document.body.scrollWidth") == 360
    keys.press("Tab")
    expect(page.locator("#cancel")).to_be_focused()
    keys.press("Enter")
    keys.press("Enter")
    shows(page, "Cancelled", "#standing")
    held.set()

    page.goto(f"{service.url}/jobs#j=missing")
    shows(page, "Choose one from the list", "#problem")
    for key in ("Shift+Tab", "ArrowRight", "Tab", "{", "Control+Enter"):
        keys.press(key)
    shows(page, "not valid JSON", "#refusal")


def fill_in_workflow(page, *steps):
    page.check("[value=workflow]")
    page.fill("[name=workflow]", json.dumps(steps))


def test_a_workflow_is_shown_whole_and_its_edit_is_the_result(service, model, tab):
    model.script("A try.", Call("Bash", command="touch made"), "Mended.", "A draft.", "Another.")
    page = open_jobs(tab, service)
    write, tell = {"name": "write", "check": "ls made"}, {"name": HOSTILE, "approval": True}
    fill_in_workflow(page, write, tell)
    page.click("#submit")
    shows(page, "Describe what is to be done", "#refusal")
    page.fill("[name=task]", "A note")
    page.click("#submit")

    page.get_by_text("Edit it first").click()
    expect(page.locator(".question textarea")).to_have_value("A draft.")
    page.fill(".question textarea", "")
    page.get_by_text("Edit it first").click()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".question textarea:invalid")).to_be_focused()
    page.fill(".question textarea", f"Better. {HOSTILE}")
    page.reload()
    expect(page.locator(".question textarea:visible")).to_have_value(f"Better. {HOSTILE}")
    page.get_by_role("button", name="Approve").click()
    story = ["step: write", "check failed", "check passed", "Finished write", f"step: {HOSTILE}"]
    for _ in ("live", "reloaded"):
        expect(page.locator(".workflow h2")).to_contain_text([*story, "edited and", "Result"])
        shows(page, f"Better. {HOSTILE}", ".result")
        shows(page, f"write → {HOSTILE}", "#standing")
        shows(page, "Cost $", "#standing")
        expect(page.locator("main :is(img, script)")).to_have_count(0)
        page.reload()

    page.click("#again")
    assert json.loads(page.input_value("[name=workflow]")) == [write, tell]
    fill_in_workflow(page, tell)
    page.click("#submit")
    page.get_by_role("button", name="Reject", exact=True).click()
    for part in ("#standing", "#jobs"):
        shows(page, "Rejected", part)
        expect(page.locator(part)).not_to_contain_text("Failed")


def test_a_job_is_limited_continued_and_deleted(serve, cli, model, tab):
    cli.write(".gitignore", "*.env\n")
    names = ["local.env", 'café "1".txt']
    model.script(*(Call("Write", file_path=name, content="text") for name in names), "Done.")
    service, held = serve("--permission-mode", "manual"), []
    page = open_jobs(tab, service)
    page.fill("[name=task]", "Write")
    page.check("[name=attended]")
    page.get_by_label("Turns").fill("0")
    page.click("#submit")
    shows(page, "Turns: ", "#refusal")
    page.get_by_label("Turns").fill("1")
    page.route("**/api/jobs", lambda route: held.append(route), times=1)
    page.click("#submit")
    shows(page, "Copying your folder", "#submit")
    while not held:
        page.evaluate("0")
    held[0].continue_()

    page.get_by_role("button", name="Always, for this job").click()
    shows(page, "At its limit", "#standing")
    page.click("#changes")
    shows(page, "because git ignores them: local.env", "#panel")
    page.keyboard.press("Escape")
    page.click("#continue")
    page.get_by_role("button", name="Yes").click()
    shows(page, "Changed 1 file", "#standing")
    page.route("**/continue", lambda route: held.append(route))
    page.dblclick("#continue")
    while len(held) < 2:
        page.evaluate("0")
    held[1].continue_()
    shows(page, "Done.")
    assert len(held) == 2
    page.click("#changes")
    expect(page.locator("#panel summary")).to_have_text(names[1])
    page.keyboard.press("Escape")

    other = tab(page.url)
    shows(other, "Done", "#standing")
    page.click("#delete")
    page.get_by_role("button", name="Delete it").click()
    shows(page, "Jobs appear here", "#jobs")
    assert service.http.get("/api/jobs").json()["jobs"] == []
    other.click("#changes")
    shows(other, "may have been deleted", "#problem")


def test_the_words_of_two_attempts_stay_apart(serve, model, tab):
    model.script(Say("First words", pause=threading.Event()), Say("Next", pause=threading.Event()))
    service = serve("--lease-seconds", 2)
    page = open_jobs(tab, service)
    page.fill("[name=task]", "Talk")
    page.click("#submit")
    shows(page, "First words")
    service.stop(signal.SIGKILL)
    service.start()
    expect(page.locator(".reply")).to_have_text(["First words", "Next"])


def test_another_tab_follows_a_continued_job_and_a_draft_is_not_overwritten(serve, model, tab):
    model.script(Call("Write", file_path="a", content="text"), "All done.")
    page = open_jobs(tab, serve())
    page.fill("[name=task]", "Write")
    page.get_by_label("Turns").fill("1")
    page.click("#submit")
    shows(page, "At its limit", "#standing")
    other = tab(page.url)
    shows(other, "At its limit", "#standing")
    page.click("#continue")
    shows(other, "All done.")

    page.click("#new")
    page.fill("[name=task]", "My draft")
    page.go_back()
    page.click("#again")
    shows(page, "My draft", "#panel")
    page.get_by_role("button", name="Replace it").click()
    expect(page.locator("[name=task]")).to_have_value("Write")
