"""The command line. Values are checked by the settings, wherever they come from."""

from argparse import BooleanOptionalAction, Namespace

from minikit.config.arguments import Parser
from minikit.config.settings import PERMISSION_MODES
from typedefs import EFFORTS, Json, SetupError

EXIT_CODES = (
    "exit codes: 0 done, 1 failed, 2 paused at tool calls, 3 limit reached, 130 interrupted"
)
SWITCH: Json = {"action": "store_true", "default": None}  # for a setting that is on or not given


def make_parser() -> Parser:
    """A setting's flag that is not given is None, so that nothing is loaded to check it."""
    parser = Parser(
        prog="mini-agent",
        usage="%(prog)s [PROMPT] [-p] [options]",
        description="A coding agent whose tools, prompt and reminders all come from MCP servers. "
        "A PROMPT is its first turn.",
        epilog=EXIT_CODES,
    )

    add = parser.add_argument_group("running").add_argument
    add(
        "-p",
        "--print",
        dest="prompt",
        metavar="TEXT",
        nargs="?",
        const="",
        help="run one prompt and exit; piped stdin is appended; may be a JSON list of blocks",
    )
    add(
        "--interactive",
        action=BooleanOptionalAction,
        help="go on to the > prompt (default: when stdin is a terminal and there is no -p)",
    )
    add(
        "--execute-tools",
        action=BooleanOptionalAction,
        help="with no-, stop at the first tool calls, print them as JSON and exit 2",
    )
    add(
        "--wait-for-stdin", action="store_true", help="wait for piped input, however late it starts"
    )
    add(
        "--line-editor",
        choices=["prompt_toolkit", "readline"],
        default="prompt_toolkit",
        help="readline is plainer, and honours .inputrc",
    )
    add("--verbose", help="show reminders and results whole", **SWITCH)
    add("--doctor", action="store_true", help="print what is loaded, and what is ignored; exit")
    add("--acp", action="store_true", help="serve an editor, over the Agent Client Protocol")
    add("--otel", help="export traces, as OTEL_* variables say", **SWITCH)
    add("--env-file", metavar="FILE", help="read variables, such as keys, from this file")
    add("--settings", metavar="FILE_OR_JSON", help="Claude Code's settings, above its other files")
    add(
        "-w",
        "--worktree",
        metavar="NAME",
        nargs="?",
        const="",
        help="work in a git worktree and branch of its own; removed at the end if unchanged",
    )

    conversations = parser.add_argument_group("conversations")
    add = conversations.add_mutually_exclusive_group().add_argument
    add(
        "-r",
        "--resume",
        metavar="PATH_OR_ID",
        nargs="?",
        const="",
        help="continue a transcript; with no value, pick from a list",
    )
    add("-c", "--continue", dest="continue_", help="continue this folder's newest", **SWITCH)

    add = conversations.add_argument
    add("--fork-session", help="with --resume or -c, continue in a copy", **SWITCH)
    add("--session-id", metavar="UUID", help="the id of the new conversation, or of the copy")
    add("--export", metavar="FILE.html", help="with --resume or -c, write the report and exit")

    add = parser.add_argument_group("results").add_argument
    add("--output-format", choices=["text", "json", "stream-json"], help="in Claude Code's shapes")
    add("--json-schema", metavar="SCHEMA", help="the answer must fit this schema, or file of one")
    add("--require-finish", help="only a call to Finish ends the run", **SWITCH)

    add = parser.add_argument_group("limits for a run, sub-agents included").add_argument
    add("--max-turns", metavar="N", help="replies of the model")
    add("--max-budget-usd", metavar="X", help="dollars")
    add("--max-input-tokens", metavar="N", help="input tokens over all requests, cached ones too")
    add("--max-seconds", metavar="N", help="seconds")

    add = parser.add_argument_group("models").add_argument
    add(
        "--model",
        metavar="NAME",
        help="sonnet, opus, haiku or a litellm name (default: by your key)",
    )
    add("--digest-model", metavar="NAME", help="the model that reads web pages")
    add("--base-url", metavar="URL", help="a compatible server; no key is needed")
    add("--context-window", metavar="N", help="the model's window in tokens, if known better")
    add("--effort", metavar="LEVEL", help=f"how much the model thinks: {', '.join(EFFORTS)}")

    add = parser.add_argument_group("character").add_argument
    add(
        "--mcp",
        metavar="SPEC",
        action="append",
        help="a server: builtin, none, a command line or a URL; repeatable (default: builtin)",
    )
    add(
        "--allow-callbacks",
        help="let the servers of --mcp hand commands, plans and sub-agents to the host",
        **SWITCH,
    )
    add("--mcp-config", metavar="FILE", action="append", help="more servers, as in .mcp.json")
    add(
        "--with",
        dest="with_",
        metavar="NAME",
        action="append",
        help="add a bundled server: memory or search; repeatable",
    )
    add("--system-prompt", metavar="TEXT", help="replace the servers' system prompt")
    add("--append-system-prompt", metavar="TEXT", help="extend the system prompt")

    add = parser.add_argument_group("signing in").add_mutually_exclusive_group().add_argument
    add("--mcp-login", metavar="SERVER", help="sign in to an MCP server with OAuth, and exit")
    add("--mcp-logout", metavar="SERVER", help="delete and revoke its tokens, and exit")

    add = parser.add_argument_group("permissions").add_argument
    add(
        "--permission-mode",
        metavar="MODE",
        help=f"{', '.join(PERMISSION_MODES)} (default: auto with -p or at a terminal; "
        "otherwise acceptEdits)",
    )
    rules: Json = {"metavar": "RULE", "action": "extend", "nargs": "+"}
    add("--allowedTools", dest="allowed_tools", help="such as 'Bash(git *),Edit'", **rules)
    add("--disallowedTools", dest="disallowed_tools", help="holds in every mode", **rules)
    add("--add-dir", metavar="DIR", action="extend", nargs="+", help="treat as part of the project")
    add("--sandbox", help="confine every command, in every mode, or do not start", **SWITCH)
    add("--no-sandbox", help="confine no command, and ask as where no sandbox works", **SWITCH)
    add(
        "--allow-host",
        metavar="HOST[:PORT]",
        action="append",
        help="let commands in the sandbox reach it; *.example.com works; repeatable",
    )
    add(
        "--pass-env",
        metavar="NAME",
        action="append",
        help="give commands in the sandbox a variable that looks like a credential; repeatable",
    )
    add("--trust", help="use the project's own set-up, for this run", **SWITCH)
    return parser


def parse_flags(arguments: list[str]) -> Namespace:
    """The prompt may follow -p, or stand anywhere as an argument. `print` says if -p was given."""
    parser = make_parser()
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, rest = parser.parse_known_args(arguments[:end])
    if unknown := [word for word in rest if _looks_like_flag(word)]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    flags.print = flags.prompt is not None
    words = [*rest, *arguments[end + 1 :]]
    if words and not flags.prompt:
        flags.prompt = words.pop(0)
    if words:
        raise SetupError(
            f"unrecognized arguments: {' '.join(words)}. Give one prompt, in quotes, as in "
            '-p "TEXT". See --help.'
        )
    return flags


def _looks_like_flag(word: str) -> bool:
    return word.startswith("-") and " " not in word.partition("=")[0]
