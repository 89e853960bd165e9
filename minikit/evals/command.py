"""`mini-agent-eval`: from the command line to an exit code."""

import asyncio
import json
import os
import shlex
import signal
import sys
import time
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from minikit.common.console import Console
from minikit.evals import tables
from minikit.evals.compare import compare
from minikit.evals.flags import AGENT_OPTIONS, make_parser
from minikit.evals.isolation import open_workplace, runs_beside
from minikit.evals.judge import Judge
from minikit.evals.progress import open_meter
from minikit.evals.results import FILE_NAME, VERSION, Results, claimed
from minikit.evals.runner import Runner, lacking, verify
from minikit.evals.subject import Subject
from minikit.evals.tasks import Task, load_tasks
from typedefs import Json, SetupError

RUNS = Path("eval-runs")


def main() -> None:
    try:
        code = Console().serve(_dispatch(make_parser().parse_args()))
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except SetupError as error:
        code = 1
        _complain(str(error))
    except OSError as error:
        code = 1
        _complain(f"{error}. Check the path and its permissions.")
    sys.exit(code)


async def _dispatch(flags: Namespace) -> int:
    if bool(flags.folder) == bool(flags.compare):
        raise SetupError("Give either a folder of tasks, or --compare with two runs. See --help.")
    if flags.compare:
        return _compare(flags)
    tasks = load_tasks(flags.folder, flags.task)
    return await (_verify if flags.verify else _run)(flags, tasks)


async def _run(flags: Namespace, tasks: list[Task]) -> int:
    subject = Subject.of({name: getattr(flags, name) for name in AGENT_OPTIONS})
    out = flags.out or RUNS / time.strftime("%Y-%m-%d-%H%M%S")
    if any(out.resolve().is_relative_to(task.folder) for task in tasks):
        raise SetupError(f"{out} is inside a task. Give --out a folder elsewhere.")
    advice = f"To go on, run the same command with --out {shlex.quote(str(out))}"
    async with _judge(flags, tasks, [RUNS, *runs_beside(out)]) as judge:
        with claimed(out):
            try:
                with open_meter() as meter:
                    runner = Runner(subject, judge, out, meter)
                    results = await runner.run(tasks, flags.tries, flags.jobs)
            except asyncio.CancelledError:
                _complain(f"Interrupted. {advice}")
                raise
            finally:
                if flags.out is None and not (out / FILE_NAME).exists():
                    with suppress(OSError):  # a run that never began leaves nothing
                        os.removedirs(out)
    if flags.output_format == "json":
        _print_json(results.to_json())
    else:
        tables.show_run(results, out)
    if missing := lacking(results, tasks, flags.tries):
        _complain(f"{len(missing)} of {len(tasks) * flags.tries} tries have no score. {advice}")
    return 1 if missing else 0


async def _verify(flags: Namespace, tasks: list[Task]) -> int:
    async with _judge(flags, tasks, []) as judge:
        faults = await verify(tasks, judge, flags.jobs)
    if flags.output_format == "json":
        _print_json({"version": VERSION, "faults": faults})
    else:
        print("\n".join(f"{name}: {fault or 'ok'}" for name, fault in faults.items()))
    return 1 if any(faults.values()) else 0


def _compare(flags: Namespace) -> int:
    comparison = compare(*map(Results.load, flags.compare))
    if flags.output_format == "json":
        _print_json(comparison)
    else:
        tables.show_comparison(comparison, *flags.compare)
    return 0


@asynccontextmanager
async def _judge(flags: Namespace, tasks: list[Task], runs: list[Path]) -> AsyncIterator[Judge]:
    secrets = [flags.folder, *(task.folder for task in tasks), *runs]
    with open_workplace(secrets, os.environ) as workplace:
        await workplace.require_sandbox()
        yield Judge(workplace, flags.check_seconds)


def _print_json(document: Json) -> None:
    print(json.dumps(document, indent=2))


def _complain(text: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        print(f"mini-agent-eval: {text}", file=sys.stderr)
