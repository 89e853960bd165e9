"""Runs as mini-agent does, and notes where the time and the memory go. Started by measure.py."""

import json
import os
import re
import time
from importlib import import_module

imports = {}  # for each part, the milliseconds and megabytes that it adds
steps = {}  # for each phase, its milliseconds in each step


def megabytes():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmRSS:\s*(\d+)", status.read())[1]) / 1024


def load(part, work):
    began, before = time.perf_counter(), megabytes()
    work()
    imports[part] = (1000 * (time.perf_counter() - began), megabytes() - before)


def time_calls(phase, owner, name):
    original = getattr(owner, name)

    async def timed(*arguments, **keywords):
        began = time.perf_counter()
        result = await original(*arguments, **keywords)
        steps.setdefault(phase, []).append(1000 * (time.perf_counter() - began))
        return result

    setattr(owner, name, timed)


def main():
    imports["Python itself"] = (1000 * time.process_time(), megabytes())
    load("asyncio, with OpenSSL", lambda: import_module("asyncio"))
    load("mini-agent's modules", lambda: import_module("minikit.fronts.cli"))

    import mini_agent
    from minikit import launch
    from minikit.config import schema
    from minikit.models.client import import_httpx
    from minikit.workspace.permissions.gate import Gate
    from minikit.workspace.shell.shell import Shell
    from minikit.workspace.undo.tracker import Tracker

    load("pydantic_core", schema.load)
    load("httpx2", import_httpx)
    time_calls("The request and its reply", mini_agent, "call_model")
    time_calls("The gate", Gate, "decide")
    time_calls("Undo", Tracker, "_record")
    time_calls("The command, in the sandbox", Shell, "run")
    try:
        launch.main()
    finally:
        load("prompt_toolkit, at the prompt only", lambda: import_module("prompt_toolkit"))
        with open(os.environ["PHASES"], "a") as file:
            print(json.dumps({"imports": imports, "steps": steps}), file=file)


if __name__ == "__main__":
    main()
