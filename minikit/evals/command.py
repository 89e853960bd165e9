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
from minikit.config.arguments import Parser
from minikit.config.schema import PositiveAmount, PositiveCount
from minikit.evals import tables
from minikit.evals.isolation import Judge, open_workplace, runs_beside
from minikit.evals.results import FILE_NAME, VERSION, Results, claimed, compare
from minikit.evals.runner import Runner, Subject, lacking, verify
from minikit.evals.tables import open_meter
from minikit.evals.tasks import Task, load_tasks
from typedefs import Json, SetupError

RUNS = Path("eval-runs")
# As mini-agent has them. The settings check the values.
AGENT_FLAGS = {
    "--model": ("NAME", "a litellm name, or local"),
    "--base-url": ("URL", "a compatible server"),
    "--effort": ("LEVEL", "how much the model thinks"),
    "--context-window": ("N", "the model's window in tokens"),
    "--system-prompt": ("TEXT", "replace the servers' system prompt"),
    "--append-system-prompt": ("TEXT", "extend the system prompt"),
    "--mcp": ("SPEC", "a server: builtin, a command line or a URL; repeatable"),
    "--env-file": ("FILE", "read variables, such as keys, from this file"),
    "--max-turns": ("N", "replies of the model in one try (default: 30)"),
    "--max-seconds": ("N", "seconds for one try"),
    "--max-budget-usd": ("X", "dollars for one try"),
}
AGENT_OPTIONS = [flag.removeprefix("--").replace("-", "_") for flag in AGENT_FLAGS]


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


def make_parser() -> Parser:
    parser = Parser(
        prog="mini-agent-eval",
        usage="%(prog)s DIR [options]\n       %(prog)s --compare A B",
        description="Runs the agent on a folder of tasks, and reports how well it did.",
        epilog="exit codes: 0 every try was scored, pass or fail; 1 otherwise; 130 interrupted",
    )
    add = parser.add_argument
    add("folder", metavar="DIR", nargs="?", type=Path, help="a folder of tasks, or one task")
    add("--task", metavar="PATTERN", action="append", default=[], help="such as '0*'; repeatable")
    parser.add_number("--tries", PositiveCount, 1, "of each task")
    parser.add_number("--jobs", PositiveCount, None, "tries at once (default: 4, or 1 for local)")
    add("--out", metavar="DIR", type=Path, help="for the results; name it again to pick up a run")
    parser.add_number("--check-seconds", PositiveAmount, 60, "for a check")
    add("--output-format", choices=["text", "json"], help="what goes to stdout")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--compare", metavar=("A", "B"), nargs=2, type=Path, help="the folders of two runs")
    add("--verify", action="store_true", help="try each check on its files and on its solution")

    add = parser.add_argument_group("the agent under test").add_argument
    for flag, (metavar, about) in AGENT_FLAGS.items():
        add(flag, metavar=metavar, help=about, action="append" if flag == "--mcp" else "store")
    return parser
