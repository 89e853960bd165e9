"""Whose a tab is, and what it does when its token or the service changes."""

import pytest
from playwright.sync_api import expect
from test_api_users import users_file
from web_browser import say, shows

pytestmark = pytest.mark.slow


@pytest.fixture
def shared(serve, tmp_path):
    return serve("--users", users_file(tmp_path), "--data", tmp_path / "data")


def is_signed_in(page, user):
    expect(page.locator(".account b")).to_have_text(user)


def is_signed_out(page):
    expect(page.get_by_label("Token")).to_be_focused()


def conversations_of(service, token):
    with service.client(token) as client:
        return client.get("/api/conversations").json()["conversations"]


def test_a_tab_keeps_its_user_until_that_user_signs_out(shared, model, tab):
    model.script("Hello, Ann.")
    ann = tab(f"{shared.url}/#token=token-of-ann")
    is_signed_in(ann, "ann")
    jobs = tab(f"{shared.url}/jobs")
    is_signed_in(jobs, "ann")
    bob = tab(f"{shared.url}/#token=token-of-bob")
    is_signed_in(bob, "bob")
    for page in (ann, jobs):
        page.reload()
        is_signed_in(page, "ann")
    say(ann, "Hello")
    shows(ann, "Hello, Ann.")
    assert not conversations_of(shared, "token-of-bob")
    with ann.expect_popup() as report:
        ann.click("#report")
    shows(report.value.frame_locator("iframe"), "Hello, Ann.", "body")

    jobs.get_by_role("button", name="Sign out").click()
    for page in (ann, jobs):
        is_signed_out(page)
    assert "token-of-ann" not in ann.evaluate("JSON.stringify([localStorage, sessionStorage])")
    bob.reload()
    bob.get_by_role("button", name="Sign out").click()
    is_signed_out(bob)
    is_signed_out(tab(shared.url))


@pytest.mark.parametrize(("path", "box"), [("/", "#entry"), ("/jobs", "[name=task]")])
def test_a_draft_is_shown_only_to_its_user(shared, tab, path, box):
    page = tab(f"{shared.url}{path}#token=token-of-ann")
    is_signed_in(page, "ann")
    page.fill(box, "Ann's secret")
    for user, draft in (("bob", ""), ("ann", "Ann's secret")):
        page.goto(f"{shared.url}{path}#token=token-of-{user}")
        is_signed_in(page, user)
        expect(page.locator(box)).to_have_value(draft)


def test_an_action_is_refused_once_the_token_stands_for_another_user(shared, tab, tmp_path):
    page = tab(f"{shared.url}/#token=token-of-ann")
    is_signed_in(page, "ann")
    page.route("**/api/conversations?*", lambda route: route.abort())  # so no poll finds out first
    shared.stop()
    users_file(tmp_path, ann=("new-token", "ann"), bob=("token-of-ann", "bob"))
    shared.start()
    say(page, "Ann's words")
    is_signed_out(page)
    assert not conversations_of(shared, "token-of-ann")
    page.get_by_label("Token").fill("new-token")
    page.keyboard.press("Enter")
    expect(page.locator("#entry")).to_have_value("Ann's words")


def test_the_page_starts_afresh_when_the_service_comes_back_changed(
    serve, cli, model, tab, tmp_path
):
    model.script("First answer.", "Second answer.")
    with_key = cli.env
    cli.env = {name: with_key[name] for name in ("HOME", "PATH", "LANG")}
    service = serve()
    page = tab(service.address)
    shows(page, "ANTHROPIC_API_KEY", "#setup")
    page.fill("#entry", "First question")
    service.stop()
    cli.env = with_key
    service.start()
    shows(page, "started afresh", "#problem")
    expect(page.locator("#setup")).to_be_hidden()
    page.press("#entry", "Enter")
    shows(page, "First answer.")

    stamp = service.http.get("/api/info").json()["stamp"]
    service.stop()
    assert service.start().http.get("/api/info").json()["stamp"] == stamp
    service.stop()
    service.flags += ["--data", str(tmp_path / "other data")]
    service.start()
    shows(page, "started afresh", "#problem")
    say(page, "Second question")
    expect(page.locator(".reply")).to_have_text(["First answer.", "Second answer."])

    page.fill("#entry", "half a thought")
    service.stop()
    cli.project = tmp_path / "elsewhere"
    cli.project.mkdir()
    service.start()
    expect(page.locator("#welcome")).to_be_visible()
    shows(page, "elsewhere", "#project")
    expect(page.locator("#entry")).to_have_value("half a thought")


def test_mistakes_get_plain_words_and_the_good_token_stays(service, tab):
    page = tab(f"{service.url}/#token=old")
    shows(page, "That link no longer works", "[role=alert]")
    page.get_by_label("Token").fill("wröng")
    page.keyboard.press("Enter")
    shows(page, "That token is wrong", "[role=alert]")
    page.get_by_label("Token").fill(f" {service.address} ")
    page.keyboard.press("Enter")
    is_signed_in(page, "local")

    other = tab(f"{service.url}/#token=old")
    shows(other, "still signed in", "#problem")
    for path in ("/typo", "/api/conversations"):
        other.goto(service.url + path)
        shows(other, "There is no page here", "body")

    page.click("#model")
    page.get_by_role("combobox", name="Model").fill("Claude Opus")
    page.keyboard.press("Enter")
    shows(page, "'Claude Opus' is not a valid model.", "dialog")
    address = page.url
    page.goto(f"{service.url}/#token=old")
    shows(page, "still signed in", "#problem")
    assert page.url == address


def test_the_address_of_a_missing_conversation_leaves_the_draft(service, tab):
    page = tab(service.address)
    is_signed_in(page, "local")
    page.fill("#entry", "half a thought")
    page.goto(f"{service.url}/#c=missing")
    shows(page, "That conversation is not here", "#problem")
    expect(page.locator("#entry")).to_have_value("half a thought")
