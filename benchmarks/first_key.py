"""The time from starting an agent in a terminal until its prompt shows a typed key."""

import os
import signal
import time
from contextlib import suppress

import pexpect

from scripted import ScriptedModel

KEY = "ж"  # in no banner
GIVE_UP_SECONDS = 20
# What a program may ask of its terminal, and wait to hear: where the cursor is, which keys and
# features there are, and the colours.
ANSWERS = {
    "\x1b[6n": "\x1b[1;1R",
    "\x1b[?u": "\x1b[?0u",
    "\x1b]10;?": "\x1b]10;rgb:ffff/ffff/ffff\x1b\\",
    "\x1b]11;?": "\x1b]11;rgb:0000/0000/0000\x1b\\",
    "\x1b[c": "\x1b[?62c",
}


def first_key(contender, project, home, awaited=KEY):
    """In milliseconds. The terminal's own echo is off, so only the agent can show the key."""
    with ScriptedModel() as model:
        (program, *words), env = contender.command(home, project, model.url)
        env["TERM"] = "xterm-256color"
        began = time.perf_counter()
        child = pexpect.spawn(program, words, cwd=project, env=env, echo=False, encoding="utf-8")
        child.delaybeforesend = None
        try:
            return 1000 * (type_until_shown(child, contender.name, awaited) - began)
        finally:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            child.close()


def until_ready(contender, project, home):
    """Until mini-agent's own editor has the keys, and its status line names the model."""
    return first_key(contender, project, home, awaited="window 0% full")


def type_until_shown(child, name, awaited):
    """The key is typed again and again, since a program may discard what comes too early."""
    shown, deadline = "", time.perf_counter() + GIVE_UP_SECONDS
    while awaited not in shown:
        if time.perf_counter() > deadline:
            raise SystemExit(f"{name} showed no prompt:\n{shown[-2000:]!r}")
        child.send(KEY)
        with suppress(pexpect.TIMEOUT):
            shown += (more := child.read_nonblocking(65536, timeout=0.005))
            child.send("".join(answer for query, answer in ANSWERS.items() if query in more))
    return time.perf_counter()
