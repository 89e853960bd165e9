"""Grep and Glob beside ripgrep alone. Usage: search.py REPOSITORY"""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from core_tools import CoreTools
from job import table, verdict

ROUNDS = 15
ALLOWANCE_MS = 20
CASES = [
    ("Grep", {"pattern": "function_4242\\b"}, ["-l", "function_4242\\b"]),
    ("Grep", {"pattern": "return 1"}, ["-l", "return 1"]),
    ("Glob", {"pattern": "**/file4242*.py"}, ["--files", "-g", "file4242*.py"]),
    # Glob lists the newest first, so ripgrep is asked for that order too.
    ("Glob", {"pattern": "**/*.py"}, ["--files", "-g", "*.py", "--sortr", "modified"]),
    ("Glob", {"pattern": "**/*.py"}, ["--files", "-g", "*.py"]),
]


async def compare(project, tool, arguments, flags):
    server = CoreTools(project, os.environ)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        result = await server.call_tool(tool, arguments, {})
        between = time.perf_counter()
        subprocess.run(["rg", *flags, "."], cwd=project, check=True, capture_output=True)
        theirs.append(1000 * (time.perf_counter() - between))
        ours.append(1000 * (between - began))
        if result.is_error or ".py" not in result.text:
            raise SystemExit(f"{tool} found nothing: {result.text}")
    own, alone = statistics.median(ours), statistics.median(theirs)
    names = [f"{tool} `{arguments['pattern']}`", f"`rg {' '.join(flags)}`"]
    return [*names, own, alone, *verdict((own - ALLOWANCE_MS) / alone, 1.5)]


rows = [asyncio.run(compare(Path(sys.argv[1]), *case)) for case in CASES]
table(["Search", "Beside", "Ours, ms", "ripgrep, ms", "Ratio, less 20 ms", "Target", ""], *rows)
