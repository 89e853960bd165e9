"""The jobs' page in real Chromium, against the real service and the scripted model."""

import json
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
    page.get_by_label("Token").fill(service.token)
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


def test_a_workflow_is_sent_and_its_step_is_edited_and_approved(service, tab):
    """The job's routes are stood in for, to see exactly what the page sends."""
    workflow = {"steps": [{"name": "write", "approval": True}]}
    question = {"id": "q", "kind": "approval", "text": "Approve?", "detail": "A draft."}
    job = {"id": "one", "title": "A note", "status": "waiting", "questions": [question]}
    page = open_jobs(tab, service)
    page.route("**/api/jobs", lambda route: route.fulfill(json={"id": "one", "jobs": []}))
    page.route("**/api/jobs/one", lambda route: route.fulfill(json=job))
    page.route("**/api/jobs/one/*", lambda route: route.fulfill(body=""))

    def sent_by(name):
        def is_sending(request):
            return request.method == "POST" and "/api/jobs" in request.url

        with page.expect_request(is_sending) as request:
            page.get_by_role("button", name=name).click()
        return request.value.post_data_json

    page.check("[value=workflow]")
    page.fill("[name=workflow]", json.dumps(workflow))
    page.fill("[name=task]", "A note")
    page.check("[name=attended]")
    assert sent_by("Submit") == {"workflow": workflow, "input": "A note", "attended": True}
    page.get_by_text("Edit it first").click()
    expect(page.locator(".question textarea")).to_have_value("A draft.")
    page.fill(".question textarea", "")
    page.get_by_text("Edit it first").click()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".question textarea:invalid")).to_be_focused()
    page.fill(".question textarea", "Better.")
    assert sent_by("Approve") == {"question_id": "q", "approved": True, "feedback": "Better."}
