"""Runs the installed command against the scripted model."""

import asyncio
import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import unquote

import pexpect

from mini_agent import Agent
from scripted import Call
from typedefs import Answer, Notice

ROOT = Path(__file__).resolve().parent.parent
SERVERS = ROOT / "tests" / "servers"
KEY = "sk-dummy-key-0123456789"
MODELS = {
    "anthropic": "claude-sonnet-5-5",
    "responses": "gpt-6.2-sol",
    "chat": "openai/some-model",
    "gemini": "gemini/gemini-3.8-flash",
}


def git(folder, *arguments, env=None, feed=b""):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, input=feed, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


class Cli:
    def __init__(self, model, project, home, installed):
        self.model = model
        self.project = project
        self.home = home
        self.prompt_changes = False
        self.installed = installed
        self.command = [f"{installed}/mini-agent"]
        self.env = {
            "HOME": str(home),
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "TERM": "xterm",
            "MINI_AGENT_MODEL": MODELS["anthropic"],
            "MINI_AGENT_BASE_URL": model.url,
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_API_KEY": KEY,
            "GEMINI_API_KEY": KEY,
        }
        if installed != (own := os.path.dirname(sys.executable)):
            self.env["PATH"] += f":{own}"  # so that the sandbox shows the tests' own Python

    def use(self, api):
        self.env["MINI_AGENT_MODEL"] = MODELS[api]

    def run(self, *args, stdin=None, code=0, timeout=100, **options):
        """Every run is checked for its exit code, tracebacks and rejected requests."""
        feed = {"stdin": subprocess.DEVNULL} if stdin is None else {"input": stdin}
        done = subprocess.run(
            [*self.command, *map(str, args)],
            cwd=self.project,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=timeout,
            **feed,
            **options,
        )
        assert "Traceback" not in done.stderr, done.stderr
        self.check_requests()
        assert done.returncode == code, done.stderr
        return done

    def check_requests(self):
        """Anthropic binds thinking to the system prompt, so a change of that earns one 400."""
        excused = "bound to a different conversation" if self.prompt_changes else None
        assert [text for text in self.model.rejected if not excused or excused not in text] == []

    def fails(self, *args, **options):
        """The one line that a bad set-up earns."""
        done = self.run(*args, code=1, **options)
        assert done.stdout == ""
        [line] = [line for line in done.stderr.splitlines() if not line.startswith("[")]
        return line

    def peak_memory(self, *args):
        """In bytes. A child's figure starts from its parent's, so a small parent stands between."""
        parent = (
            "import resource, subprocess, sys\n"
            "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        between = copy.copy(self)
        between.command = [sys.executable, "-c", parent, *self.command]
        return int(between.run(*args).stdout) * (1 if sys.platform == "darwin" else 1024)

    def start(self, *args, stdin=subprocess.DEVNULL):
        return subprocess.Popen(
            [*self.command, *map(str, args)],
            cwd=self.project,
            env=self.env,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def terminal(self, *args, columns=100):
        program, *rest = [*self.command, *map(str, args)]
        child = pexpect.spawn(
            program,
            rest,
            cwd=self.project,
            env=self.env,
            encoding="utf-8",
            codec_errors="replace",
            timeout=30,
            dimensions=(40, columns),
        )
        child.delaybeforesend = None
        child.linesep = "\r"  # Enter. A line feed is Ctrl-J, which makes a new line.
        return child

    def agent(self, **flags):
        """The same agent in this process, for tests that would be slow one process each."""
        self.events = []
        return Agent(cwd=self.project, environ=self.env, on_event=self.events.append, **flags)

    def turn(self, task=None, **flags):
        async def run():
            async with self.agent(**flags) as agent:
                return await agent.run(task)

        outcome = asyncio.run(run())
        self.check_requests()
        return outcome

    def asking(self, *answers):
        """An `ask` that gives these answers, and then no."""
        self.questions, queue = [], list(answers)

        async def ask(question):
            self.questions.append(question)
            return queue.pop(0) if queue else Answer(False)

        return ask

    def git(self, *arguments):
        return git(self.project, *arguments, env=self.env)

    def set_up(self, where=".claude/settings.json", **settings):
        return self.write(where, settings)

    @property
    def notices(self):
        return [event.text for event in self.events if isinstance(event, Notice)]

    def write(self, name, text):
        """A file in the project, or with ~/ in the home."""
        path = self.home / name[2:] if name.startswith("~/") else self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if isinstance(text, str) else json.dumps(text))
        return path

    def configure(self, text):
        return self.write("~/.config/mini-agent/config.toml", text)

    @property
    def transcripts(self):
        return sorted(self.home.glob(".claude/projects/*/*.jsonl"), key=os.path.getmtime)

    @property
    def last(self):
        """The latest request that the model saw."""
        return self.model.requests[-1]

    @property
    def results(self):
        return [result.text for result in self.last.results]


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def wait_until(condition, pause=0.01):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def leave(child):
    """Ctrl-D at the prompt. Returns the exit code."""
    child.sendeof()
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


class Puppet:
    """A server that follows a plan: see servers/puppet.py."""

    def __init__(self, cli, name="plan", **plan):
        self.plan = cli.write(f"~/{name}.json", plan)
        self.spec = f"{SERVERS / 'puppet.py'} {self.plan}"
        self.flags = ["--mcp", "builtin", "--mcp", self.spec]

    def requests(self, method):
        log = Path(f"{self.plan}.log")
        return [line for line in lines_of(log) if line["method"] == method] if log.exists() else []

    @property
    def uris(self):
        return [request["params"]["uri"] for request in self.requests("resources/read")]

    def hook_inputs(self, event):
        prefix = f"hook://{event}/"
        encoded = [uri.removeprefix(prefix) for uri in self.uris if uri.startswith(prefix)]
        return [json.loads(unquote(text)) for text in encoded]


def callback_tool(kind, **fields):
    reply = json.dumps({"kind": kind, **fields})
    return {"reply": reply, "_meta": {"mini-agent/callbacks": [kind]}}


def specific(**fields):
    return {"hookSpecificOutput": fields}


def task(prompt, kind="general-purpose"):
    return Call("Task", description=prompt, prompt=prompt, subagent_type=kind)


def todos(*items):
    listed = [{"content": item, "status": "pending", "activeForm": item} for item in items]
    return Call("TodoWrite", todos=listed)
