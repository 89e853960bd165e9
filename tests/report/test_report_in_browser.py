"""The page in headless Chromium."""

import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from report_browser import Browser
from report_samples import Sample, call, hostile, hostile_text, image, long_run, text, thinking

from harness import wait_until

pytestmark = pytest.mark.slow

IN_CI = os.environ.get("CI") == "true"  # read now: the tests' own environment is cleared


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if not program:
        (pytest.fail if IN_CI else pytest.skip)("chromium is not installed")
    browser = Browser(program, tmp_path_factory.mktemp("browser"))
    yield browser
    browser.close()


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
    browser, site, tmp_path
):
    report = hostile(tmp_path, site.url).export()
    bare = tmp_path / "bare.html"
    bare.write_text(report.read_text().replace("Content-Security-Policy", "Nothing"))
    for path in report, bare:
        browser.open(path)
        browser.unfold()
        assert browser.evaluate("window.ran") is None
        requests = [sent["request"]["url"] for sent in browser.seen("Network.requestWillBeSent")]
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert "<script>window.ran = 1</script>" in browser.element(".markdown", "textContent")
    assert site.paths == []


def test_the_policy_stops_markup_that_got_past_the_escaping(browser, site, tmp_path):
    markup = re.sub(r"<meta.*?>", "", hostile_text(site.url))  # no policy covers a refresh
    page = Sample(tmp_path).export()
    page.write_text(page.read_text().replace("<main>", f"<main>{markup}"))
    browser.open(page)
    assert (browser.evaluate("window.ran"), site.paths) == (None, [])

    # Without it the same markup does its harm, so these tests would see any.
    page.write_text(page.read_text().replace("Content-Security-Policy", "Nothing"))
    browser.open(page)
    assert browser.evaluate("window.ran") == 1
    assert "/img" in site.paths


def test_in_a_thousand_steps_a_bar_leads_to_its_step_whose_output_unfolds(browser, tmp_path):
    browser.open(long_run(tmp_path, 1000).export())
    browser.click(".bars a[href='#step-77']")
    wait_until(lambda: 0 <= browser.element("#step-77", "getBoundingClientRect().top") < 50)
    assert browser.element("#step-77", "innerText").count("a line of output") == 10
    browser.click("#step-77 .more > summary")
    assert browser.element("#step-77", "innerText").count("a line of output") == 30
    browser.click("nav a[href='#end']")
    wait_until(lambda: browser.element("#step-1000", "getBoundingClientRect().top") < 900)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_fits_a_narrow_screen_in_either_scheme(browser, tmp_path, scheme):
    wide, sample = "w" * 400, Sample(tmp_path)
    sample.prompt([text(wide), image(size=(2000, 50))], cwd=wide)
    table = f"| {wide} | b |\n|---|---|\n| 1 | 2 |"
    edit = call("e", "Edit", file_path=wide, old_string="x", new_string=wide)
    sample.reply(
        thinking(wide), f"```\n{wide}\n```\n{table}", edit, call("a", wide, **{wide: wide})
    )
    sample.subagent("1", "a", description=wide).reply(wide, call("b", "Bash", command=wide))
    sample.result("a", wide)
    browser.open(sample.export(), width=340, height=4000, scheme=scheme)
    spilling = """[...document.querySelectorAll('html, .step, .call')]
        .filter(box => box.scrollWidth > box.clientWidth).map(box => box.className)"""
    assert browser.evaluate(spilling) == []
    browser.unfold()
    assert browser.evaluate(spilling) == []
    assert browser.element("img", "naturalWidth") == 2000

    def is_light(colour):
        value = browser.evaluate(f"getComputedStyle(document.body).{colour}")
        return sum(map(int, re.findall(r"\d+", value))) > 3 * 128

    assert (is_light("backgroundColor"), is_light("color")) == (scheme == "light", scheme == "dark")
