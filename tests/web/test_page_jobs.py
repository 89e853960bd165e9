"""The jobs' page in real Chromium, against the real service and the scripted model."""

import json
import subprocess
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


def lose_the_answer(route):
    route.fetch()
    route.abort()


def test_a_job_is_submitted_once_answered_and_gives_its_patch(serve, model, tab, project):
    model.script(Call("Write", file_path="made.txt", content=f"{HOSTILE}\n"), "All **done**.")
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
    environment = service.cli.env
    subprocess.run(
        ["git", "apply", download.value.path()], cwd=project, env=environment, check=True
    )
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


def test_a_workflows_step_is_edited_and_approved(service, model, tab):
    model.script("A first draft.", "Published.")
    steps = [{"name": "write", "approval": True}, {"name": "publish"}]
    page = open_jobs(tab, service)
    page.check("[value=workflow]")
    page.fill("[name=workflow]", json.dumps({"steps": steps}))
    page.fill("[name=task]", "write a note")
    page.check("[name=attended]")
    page.get_by_role("button", name="Submit").click()
    shows(page, "A first draft.", ".question .detail")
    page.get_by_text("Edit it first").click()
    page.fill(".question textarea", "A better draft.")
    page.get_by_role("button", name="Approve").click()
    shows(page, "Done", "#standing")
    expect(page.locator(".prompt").last).to_contain_text("A better draft.")
    page.click("#changes")
    shows(page, "changed no files", "#panel")
