"""Measures the search server's ranking on CoSQA, through the real index.

DATA holds functions.json, a list of functions, and queries.json, a list of objects with a `query`
and the index of the `function` that answers it.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from minikit.servers.search.server import SWITCH, Engine, report_on_stderr


def write_corpus(data: Path, project: Path) -> None:
    project.mkdir(parents=True, exist_ok=True)
    for number, code in enumerate(json.loads((data / "functions.json").read_bytes())):
        file = project / f"{number}.py"
        if not file.exists():
            file.write_text(code, encoding="utf-8")


def measure(engine: Engine, data: Path) -> str:
    gains, seconds, unanswered = [], [], 0
    for case in json.loads((data / "queries.json").read_bytes()):
        started = time.perf_counter()
        paths = [passage.path for passage in engine.search(case["query"], limit=10)]
        seconds.append(time.perf_counter() - started)
        answer = f"{case['function']}.py"
        gains.append(1 / math.log2(paths.index(answer) + 2) if answer in paths else 0)
        unanswered += not paths
    return (
        f"nDCG@10 {statistics.mean(gains):.3f} on {len(gains)} queries, {unanswered} unanswered, "
        f"median {statistics.median(seconds) * 1000:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("mode", choices=["words", "embeddings"], nargs="?", default="words")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the vectors between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = options.keep or Path(scratch)
        write_corpus(options.data, work / "project")
        switch = "1" if options.mode == "embeddings" else "0"
        environ = {**os.environ, "XDG_CACHE_HOME": str(work / "cache"), SWITCH: switch}
        with closing(Engine(work / "project", environ, report_on_stderr)) as engine:
            engine.search("the first query builds the index")
            if options.mode == "embeddings":
                if engine.embeddings is None:
                    parser.error("this needs the embeddings extra")
                engine.embeddings.settled.wait()
                if engine.embeddings.has_failed:
                    raise SystemExit(1)
            print(measure(engine, options.data))


if __name__ == "__main__":
    main()
