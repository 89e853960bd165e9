"""200 agents in one process, each in a folder of its own. Usage: many_agents.py SCRATCH"""

import asyncio
import multiprocessing
import os
import re
import resource
import sys
import threading
import time
from pathlib import Path

from contenders import anthropic
from job import table, verdict
from mini_agent import Agent
from minikit.team import AgentManager
from scripted import Call, ScriptedModel

COUNT = 200


def serve(connection):
    """In a process of its own, so that its memory is not counted."""
    everyone = threading.Barrier(COUNT, timeout=120)

    def reply(seen):
        name = seen.texts[-1]
        steps = [
            Call("Write", file_path="name.txt", content=f"draft {name}"),
            Call("Read", file_path="name.txt"),
            Call("Edit", file_path="name.txt", old_string="draft", new_string="final"),
            Call("Grep", pattern="final", output_mode="content"),
            Call("Bash", command='echo "$(cat name.txt) in ${PWD##*/}"'),
        ]
        if name != "warm":
            everyone.wait()  # no agent takes a step until all have asked for it
        return steps[len(seen.results)] if len(seen.results) < 5 else seen.results[-1].text

    with ScriptedModel() as model:
        model.fallback = reply
        connection.send(model.url)
        connection.recv()


def peak_mb():
    """Of this process alone. `getrusage` would start from the memory of whoever started it."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


async def run_all(names, scratch, url):
    environ = {"HOME": str(scratch), "PATH": os.environ["PATH"], **anthropic(url)}
    async with AgentManager(max_concurrency=len(names)) as manager:
        for name in names:
            (scratch / name).mkdir()
            options = {"environ": environ, "permission_mode": "bypassPermissions"}
            manager.register(Agent(name, cwd=scratch / name, **options))
        outcomes = await manager.run_many({name: name for name in names})
    for name, outcome in outcomes.items():
        if outcome.text != f"final {name} in {name}":
            raise SystemExit(f"{name} answered {outcome.text!r}")


def main(scratch):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=[theirs], daemon=True).start()
    url = ours.recv()
    asyncio.run(run_all(["warm"], scratch, url))  # so that imports are not counted either
    before, began = peak_mb(), time.perf_counter()
    asyncio.run(run_all([f"agent{number}" for number in range(COUNT)], scratch, url))
    seconds, each = time.perf_counter() - began, (peak_mb() - before) / COUNT
    table(
        ["Agents", "Right answers", "Seconds", "Memory each", "Target", ""],
        [str(COUNT), str(COUNT), seconds, *verdict(each, 2, " MB")],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
