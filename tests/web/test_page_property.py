"""What the page shows live, after a reload and after a restart is the same, over seeded runs."""

import random
import signal
import threading

import pytest
from playwright.sync_api import expect
from web_browser import say, shows

from harness import wait_until
from scripted import Call, Say

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]  # each story restarts four times

ENTRIES = "#timeline > .group > *"
STORED = "#timeline :is(.prompt .prose, .compaction, .call > summary)"  # which the transcript has


class Story:
    """Each action leaves the conversation idle."""

    def __init__(self, service, model, page, id):
        self.service, self.model, self.page, self.id = service, model, page, id
        self.sent = []  # every message that was accepted, and not taken back
        self.count = 0

    def state(self):
        return self.service.get(self.id).json()

    def send(self, *script):
        self.count += 1
        self.sent.append(f"Message {self.count}.")
        self.model.script(*script)
        say(self.page, self.sent[-1])
        shows(self.page, self.sent[-1], "#timeline" if script else "#waiting")

    def finish_a_turn(self):
        self.send(Call("Glob", pattern=f"*.{self.count}"), f"Answer {self.count}.")
        shows(self.page, f"Answer {self.count - 1}.")

    def begin_a_reply(self):
        self.held = threading.Event()
        self.send(Say(f"Half{self.count}", pause=self.held))
        shows(self.page, f"Half{self.count - 1}")

    def open_a_question(self):
        self.send(Say(*(Call("Bash", command=f"touch {name}{self.count}") for name in "ab")))
        shows(self.page, "touch a", ".question")

    def stop(self):
        self.page.click("#stop")
        expect(self.page.locator("#entry")).to_have_value(self.sent.pop())

    def restart(self, how):
        self.service.stop(how)
        self.service.start()
        self.service.get(self.id)

    def undo(self):
        undone = self.service.post(self.id, "undo").json()["prompt"]
        assert undone == self.sent.pop()

    def compact(self):
        self.model.script("The summary.")
        assert self.service.post(self.id, "compact").is_success

    def run_a_command(self):
        assert self.service.post(self.id, "commands", text=f"!echo {self.count}").is_success


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


@pytest.mark.parametrize("seed", range(3))
def test_live_reloaded_and_restarted_pages_agree(serve, model, tab, home, seed):
    chance = random.Random(seed)
    service = serve("--permission-mode", "manual")
    id = service.create()
    live = tab(f"{service.address}&c={id}")
    other = tab(live.url)
    story = Story(service, model, live, id)

    def agree():
        wait_until(lambda: not story.state()["is_running"], pause=0.05)
        expect(live.locator("#stop")).to_be_hidden()
        other.reload()
        expect(other.locator(".prompt .prose")).to_have_text(story.sent)
        shows(other, "$", "#usage")
        wait_until(lambda: texts(live, f"{ENTRIES}, #usage") == texts(other, f"{ENTRIES}, #usage"))

    story.finish_a_turn()
    endings = ["stop", signal.SIGTERM, signal.SIGKILL]
    chance.shuffle(endings)
    for ending in endings:
        chance.choice([story.begin_a_reply, story.open_a_question])()
        story.send()
        if ending == "stop":
            story.stop()
        else:
            story.restart(ending)
            assert story.state()["waiting"] == story.sent[-1:]
        story.finish_a_turn()
        agree()
        for action in chance.sample([story.undo, story.compact, story.run_a_command], 2):
            action()
            agree()

    shown, stored = texts(live, ENTRIES), texts(live, STORED)
    story.restart(signal.SIGKILL)
    agree()
    assert texts(other, ENTRIES) == shown

    live.close()
    service.stop()
    next(home.rglob("*.events")).unlink()
    service.start()
    other.reload()
    wait_until(lambda: texts(other, STORED) == stored)
