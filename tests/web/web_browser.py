"""Chromium, for the tests of the page."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


@pytest.fixture
def tab(home):
    """Opens an address in a new tab. A script's error or a breach of the policy fails the test."""
    faults = []

    def note(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    def open_tab(address):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", note)
        page.goto(address)
        return page

    chromium = shutil.which("chromium")
    assert chromium, "Install chromium to run the page's tests."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        context = browser.new_context()
        yield open_tab
        browser.close()
    assert not faults


def say(page, text):
    expect(page.locator("#folder")).not_to_be_empty()
    page.fill("#entry", text)
    page.press("#entry", "Enter")


def shows(page, text, where="#timeline"):
    expect(page.locator(where)).to_contain_text(text)
