"""The command line of `mini-agent-eval`."""

from pathlib import Path

from minikit.config.arguments import Parser
from minikit.config.schema import PositiveAmount, PositiveCount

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
