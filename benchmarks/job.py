"""The scripted job, timed from the model's side: a prompt, N commands in turn, and an answer."""

import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripted import Call, Say, ScriptedModel

KEY = "sk-dummy-key-0123456789"


@dataclass(frozen=True)
class Contender:
    name: str
    # From the home, the project and the model's URL, the command and its variables.
    set_up: Callable[[Path, Path, str], tuple[list, dict]]
    tool: str = "Bash"
    parameter: str = "command"
    step: str = "echo step-$(({}+0))"  # the command, from its number
    unattended: tuple[str, ...] = ("-p", "go")  # the words that make it run one prompt and exit

    def command(self, home, project, url):
        """The words that open its prompt, and its whole environment."""
        words, variables = self.set_up(home, project, url)
        common = {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        return list(map(str, words)), common | variables


@dataclass(frozen=True)
class Run:
    """Times are in milliseconds."""

    first_request: float
    steps: list[float]  # each from a reply to the next request
    exit: float  # from the last reply
    whole: float
    peak_mb: float
    sizes: list[int]  # of the requests, in bytes

    @property
    def step(self):
        return statistics.median(self.steps)

    @property
    def first_kb(self):
        return self.sizes[0] / 1000


def peak_mb(pid):
    """The peaks of a running process and of those below it, added up.

    `wait4` will not do: its figure is never less than the memory of whoever started the process.
    """
    try:
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except (FileNotFoundError, ProcessLookupError):
        return 0
    own = int(peak[1]) / 1024 if peak else 0  # one that has ended has none
    return own + sum(peak_mb(child) for child in " ".join(lists).split())


class Stopwatch(ScriptedModel):
    """It reads no request but the first, so that its own time stays flat."""

    def __init__(self, contender, steps, thinks):
        super().__init__()
        self.contender, self.steps = contender, steps
        self.thinks = thinks  # the seconds before its first reply; the others come at once
        self.arrivals, self.replies, self.sizes = [], [], []
        self.last_body = b""
        self.pid, self.peak_mb = None, None

    def answer(self, api, seen, raw):
        self.arrivals.append(time.perf_counter())
        self.sizes.append(len(raw))
        if len(self.sizes) == 1:
            self.first_body = json.loads(raw)
            time.sleep(self.thinks)
        seen.body, seen.model, self.last_body = self.first_body, self.first_body["model"], raw
        number = len(self.sizes)
        arguments = {self.contender.parameter: self.contender.step.format(number)}
        reply = Say(Call(self.contender.tool, **arguments) if number <= self.steps else "Done.")
        if number > self.steps:
            self.peak_mb = peak_mb(self.pid)
        self.replies.append(time.perf_counter())
        return reply


def run_job(contender, steps, project, home=None, thinks=0):
    with tempfile.TemporaryDirectory() as scratch, Stopwatch(contender, steps, thinks) as model:
        home = home or Path(scratch)
        command, env = contender.command(home, project, model.url)
        with Path(scratch, "output").open("w+") as output:
            began = time.perf_counter()
            process = subprocess.Popen(
                [*command, *contender.unattended],
                cwd=project,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            model.pid = process.pid
            status = process.wait()
            ended = time.perf_counter()
            output.seek(0)
            ran_all = len(model.sizes) == steps + 1 and f"step-{steps}".encode() in model.last_body
            if status or not ran_all:
                raise SystemExit(f"{contender.name} did not do the job:\n{output.read()[-2000:]}")
    waits = zip(model.replies, model.arrivals[1:], strict=False)
    return Run(
        first_request=1000 * (model.arrivals[0] - began),
        steps=[1000 * (arrival - reply) for reply, arrival in waits],
        exit=1000 * (ended - model.replies[-1]),
        whole=1000 * (ended - began),
        peak_mb=model.peak_mb,
        sizes=model.sizes,
    )


def in_turn(jobs, rounds):
    """Each job's runs, taken in turn so that a busy moment hits all alike. One round warms up."""
    runs = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            runs[name].append(job())
    return {name: found[1:] for name, found in runs.items()}


def median(runs, figure):
    return statistics.median(getattr(run, figure) for run in runs)


def table(heading, *rows):
    print()
    for row in (heading, ["---"] * len(heading), *rows):
        cells = (
            f"{cell:.{1 if cell < 100 else 0}f}" if isinstance(cell, float) else cell
            for cell in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def verdict(value, limit, unit=" x"):
    return [f"{value:.2f}{unit}", f"{limit:g}{unit}", "met" if value <= limit else "MISSED"]
