"""The page in headless Chromium."""

import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest
from playwright.sync_api import sync_playwright
from report_samples import Sample, call, hostile, hostile_text, image, long_run, text, thinking

from harness import wait_until

pytestmark = pytest.mark.slow

IN_CI = os.environ.get("CI") == "true"  # read now: the tests' own environment is cleared
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if not program:
        (pytest.fail if IN_CI else pytest.skip)("chromium is not installed")
    scratch = {"HOME": str(tmp_path_factory.mktemp("browser")), "PATH": os.environ["PATH"]}
    with patch.dict(os.environ, scratch, clear=True):  # it starts before any test's `home`
        playwright = sync_playwright().start()
    try:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)
    finally:
        playwright.stop()


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1200, "height": 900}) as page:
        yield page


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    settle(page)


def settle(page):
    """What scrolls into view in one frame is laid out in the next."""
    for _ in range(3):
        page.evaluate("new Promise(requestAnimationFrame)")


def top_of(page, selector):
    return page.locator(selector).bounding_box()["y"]


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_hostile_text_runs_nothing_and_fetches_nothing_even_without_the_policy(
    page, site, tmp_path
):
    report = hostile(tmp_path, site.url).export()
    bare = tmp_path / "bare.html"
    bare.write_text(report.read_text().replace("Content-Security-Policy", "Nothing"))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    for path in report, bare:
        requests.clear()
        page.goto(path.as_uri())
        unfold(page)
        assert page.evaluate("window.ran") is None
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert "<script>window.ran = 1</script>" in page.text_content(".markdown")
    assert site.paths == []


def test_the_policy_stops_markup_that_got_past_the_escaping(page, site, tmp_path):
    markup = re.sub(r"<meta.*?>", "", hostile_text(site.url))  # no policy covers a refresh
    report = Sample(tmp_path).export()
    report.write_text(report.read_text().replace("<main>", f"<main>{markup}"))
    page.goto(report.as_uri())
    assert (page.evaluate("window.ran"), site.paths) == (None, [])

    # Without it the same markup does its harm, so these tests would see any.
    report.write_text(report.read_text().replace("Content-Security-Policy", "Nothing"))
    page.goto(report.as_uri())
    assert page.evaluate("window.ran") == 1
    assert "/img" in site.paths


def test_in_a_thousand_steps_a_bar_leads_to_its_step_whose_output_unfolds(page, tmp_path):
    page.goto(long_run(tmp_path, 1000).export().as_uri())
    page.click(".bars a[href='#step-77']")
    wait_until(lambda: 0 <= top_of(page, "#step-77") < 50)
    assert page.inner_text("#step-77").count("a line of output") == 10
    page.click("#step-77 .more > summary")
    assert page.inner_text("#step-77").count("a line of output") == 30
    page.click("nav a[href='#end']")
    wait_until(lambda: top_of(page, "#step-1000") < 900)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_narrow_screen_in_either_scheme(page, tmp_path, scheme):
    wide, sample = "w" * 400, Sample(tmp_path)
    sample.prompt([text(wide), image(size=(2000, 50))], cwd=wide)
    table = f"| {wide} | b |\n|---|---|\n| 1 | 2 |"
    edit = call("e", "Edit", file_path=wide, old_string="x", new_string=wide)
    sample.reply(
        thinking(wide), f"```\n{wide}\n```\n{table}", edit, call("a", wide, **{wide: wide})
    )
    sample.subagent("1", "a", description=wide).reply(wide, call("b", "Bash", command=wide))
    sample.result("a", wide)
    sample.result("e", "Edited", miniAgent={"diff": f"-x\n+{wide}"})
    page.set_viewport_size({"width": 340, "height": 4000})
    page.emulate_media(color_scheme=scheme)
    page.goto(sample.export().as_uri())
    spilling = """[...document.querySelectorAll('html, .step, .call')]
        .filter(box => box.scrollWidth > box.clientWidth).map(box => box.className)"""
    assert page.evaluate(spilling) == []
    unfold(page)
    assert page.evaluate(spilling) == []
    assert page.evaluate("document.querySelector('img').naturalWidth") == 2000

    def is_light(colour):
        value = page.evaluate(f"getComputedStyle(document.body).{colour}")
        return sum(map(int, re.findall(r"\d+", value))) > 3 * 128

    assert (is_light("backgroundColor"), is_light("color")) == (scheme == "light", scheme == "dark")
