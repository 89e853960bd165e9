"""The released flags, variables, exit codes and JSON of the commands."""

import json
import re
import signal
import threading

import pytest
from compat_support import (
    BYPASS,
    MANUAL,
    NUMBER,
    USAGE,
    assert_holds,
    first,
    json_lines,
    lay_out,
    make_repository,
    use_command,
)

from harness import task, wait_until
from scripted import Call, Fault, Say

pytestmark = pytest.mark.slow

MODEL = "claude-sonnet-5-5"
JSON = ("--output-format", "json")
SHARED_FLAGS = """-h --help --version --model --base-url --effort --context-window --system-prompt
    --append-system-prompt --mcp --env-file --max-turns --max-seconds --max-budget-usd
    --output-format"""
FLAGS = {
    "mini-agent": f"""{SHARED_FLAGS} -p --interactive --no-interactive --execute-tools
        --no-execute-tools --wait-for-stdin --resume -c --continue --fork-session --export
        --json-schema --require-finish --max-input-tokens --digest-model --mcp-config
        --permission-mode --allowedTools --disallowedTools --add-dir --sandbox --trust --verbose""",
    "mini-agent-eval": f"""{SHARED_FLAGS} --task --tries --jobs --out --check-seconds --compare
        --verify""",
    "mini-agent-tools": "-h --help --version",
}
STAMP = {"session_id": str, "uuid": str}
RESULT = STAMP | {
    "type": "result",
    "subtype": str,
    "is_error": bool,
    "terminal_reason": str,
    "num_turns": int,
    "duration_ms": int,
    "duration_api_ms": int,
    "stop_reason": str | None,
    "api_error_status": int | None,
    "total_cost_usd": NUMBER,
    "usage": USAGE,
    "modelUsage": dict,
    "permission_denials": list,
    "changes": {"available": bool, "added": list, "modified": list, "deleted": list},
}
MEASURES = dict.fromkeys(
    ["steps", "input_tokens", "output_tokens", "cost_usd", "seconds", "tool_errors"], NUMBER
)


def shared_flags(cli):
    """A value for each flag that both the agent and the evaluator take."""
    cli.write("keys.env", f"ANTHROPIC_API_KEY={cli.env.pop('ANTHROPIC_API_KEY')}\n")
    del cli.env["MINI_AGENT_MODEL"], cli.env["MINI_AGENT_BASE_URL"]
    return f"""--model {MODEL} --base-url {cli.model.url} --effort low --context-window 100000
        --system-prompt BEGINNING --append-system-prompt ENDING --mcp builtin --env-file keys.env
        --max-turns 5 --max-seconds 60 --max-budget-usd 1.5""".split()


def result_of(cli, *flags, code):
    result = json.loads(cli.run("-p", "go", *JSON, *BYPASS, *flags, code=code).stdout)
    assert_holds(result, RESULT)
    return result


@pytest.mark.parametrize("command", FLAGS)
def test_help_names_every_released_flag(cli, command):
    use_command(cli, command)
    named = re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", cli.run("--help").stdout)
    assert set(FLAGS[command].split()) - set(named) == set()


@pytest.mark.parametrize("command", FLAGS)
def test_version_and_short_help(cli, command):
    use_command(cli, command)
    assert re.search(r"\d+\.\d+", cli.run("--version").stdout)
    assert "--version" in cli.run("-h").stdout


def test_the_flags_of_a_script_work_together(cli, model):
    cli.write("servers.json", {"mcpServers": {}})
    flags = f"""--no-interactive --execute-tools --wait-for-stdin --verbose --trust --require-finish
        --output-format text --max-input-tokens 100000 --digest-model {MODEL} --add-dir {cli.home}
        --mcp-config servers.json --allowedTools Read,Edit Bash(ls) --disallowedTools WebSearch
        --disallowedTools WebFetch --resume new.jsonl""".split()
    model.script(Call("Finish", summary="The summary."))
    done = cli.run("-p", "From the flag", *shared_flags(cli), *flags, *MANUAL, stdin="From a pipe")
    assert done.stdout == "The summary.\n" and (cli.project / "new.jsonl").exists()
    assert re.search("(?s)From the flag.*From a pipe", "".join(cli.last.texts))
    assert re.search("(?s)BEGINNING.*ENDING", cli.last.system)
    assert {"WebSearch", "WebFetch"}.isdisjoint(cli.last.tools)


def test_the_flags_that_the_others_rule_out(cli, model, sandbox_works):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = sandbox_works("bubblewrap")
    model.script("First.", Call("Bash", command="touch inside ~/outside"), "Second.")
    assert cli.run(*MANUAL, stdin="Only a pipe").stdout == "First.\n"
    cli.run("-p", "--continue", "--sandbox", "--permission-mode", "acceptEdits", "Text comes last")
    assert {"Only a pipe", "Text comes last"} <= {text.strip() for text in cli.last.texts}
    assert (cli.project / "inside").exists() and not (cli.home / "outside").exists()


@pytest.mark.parametrize(
    ("mode", "writes"),
    [("manual", 0), ("default", 0), ("plan", 0), ("acceptEdits", 1), ("bypassPermissions", 1)],
)
def test_permission_modes(cli, model, mode, writes):
    model.script(Call("Write", file_path="new.txt", content="new"), "ok")
    cli.run("-p", "go", "--permission-mode", mode)
    assert (cli.project / "new.txt").exists() == writes


def test_every_variable(cli, model):
    variables = {
        "DIGEST_MODEL": MODEL,
        "EFFORT": "low",
        "PERMISSION_MODE": "manual",
        "SYSTEM_PROMPT": "BEGINNING",
        "APPEND_SYSTEM_PROMPT": "ENDING",
        "CONTEXT_WINDOW": "100000",
        "MAX_TURNS": "1",
        "MAX_BUDGET_USD": "1.5",
        "MAX_INPUT_TOKENS": "100000",
        "MAX_SECONDS": "60",
        "MCP": "builtin",
        "MCP_CONFIG": str(cli.write("servers.json", {"mcpServers": {}})),
        "ALLOWED_TOOLS": "Write",
        "DISALLOWED_TOOLS": "WebSearch",
        "ADD_DIR": str(cli.home),
        "VERBOSE": "false",
        "SANDBOX": "false",
    }
    cli.env |= {f"MINI_AGENT_{name}": value for name, value in variables.items()}
    model.script(Call("Write", file_path="new.txt", content="new"))
    result = json.loads(cli.run("-p", "go", *JSON, code=3).stdout)
    expected = {"subtype": "error_max_turns", "terminal_reason": "max_turns", "errors": [str]}
    assert_holds(result, RESULT | expected | {"modelUsage": {MODEL: {"contextWindow": 100000}}})
    assert (cli.project / "new.txt").exists() and "WebSearch" not in cli.last.tools
    assert re.search("(?s)BEGINNING.*ENDING", cli.last.system)


def test_a_bad_flag_is_exit_1_and_still_a_result(cli):
    result = result_of(cli, "--no-such-flag", code=1)
    assert_holds(result, {"subtype": "error_during_execution", "is_error": True, "errors": [str]})


def test_a_failure_of_the_model_is_exit_1(cli, model):
    model.script(Fault(401))
    expected = {"subtype": "success", "is_error": True, "result": str, "api_error_status": 401}
    assert_holds(result_of(cli, code=1), expected | {"terminal_reason": "api_error"})


def test_a_dry_run_is_exit_2_and_prints_the_calls(cli, model):
    model.fallback = lambda seen: Call("Bash", command="ls").with_id("toolu_1")
    calls = [{"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {"command": "ls"}}]
    done = cli.run("-p", "go", "--no-execute-tools", *BYPASS, code=2)
    assert_holds(json.loads(done.stdout), calls)
    expected = {"is_error": False, "pending_calls": calls, "terminal_reason": "tool_deferred"}
    assert_holds(result_of(cli, "--no-execute-tools", code=2), expected)


@pytest.mark.parametrize(
    ("limit", "subtype"),
    [
        ("--max-turns=1", "error_max_turns"),
        ("--max-budget-usd=0.000001", "error_max_budget_usd"),
        ("--max-input-tokens=1", "error_during_execution"),
        ("--max-seconds=0.5", "error_during_execution"),
    ],
)
def test_a_limit_is_exit_3(cli, model, limit, subtype):
    model.script(Call("LS"), Say(pause=threading.Event()))
    expected = {"subtype": subtype, "is_error": True, "errors": [str]}
    assert_holds(result_of(cli, limit, code=3), expected)


def test_a_blocked_prompt_is_exit_1(cli):
    hook = {"type": "command", "command": "echo No. >&2; exit 2"}
    cli.set_up("~/.claude/settings.json", hooks={"UserPromptSubmit": [{"hooks": [hook]}]})
    assert_holds(result_of(cli, code=1), {"is_error": True, "terminal_reason": "hook_stopped"})


@pytest.mark.parametrize(("name", "code"), [("SIGHUP", 129), ("SIGINT", 130), ("SIGTERM", 143)])
def test_the_exit_code_of_a_signal(cli, model, name, code):
    model.script(Say("Half", pause=threading.Event()))
    with cli.start("-p", "go", *BYPASS) as process:
        wait_until(lambda: model.requests)
        process.send_signal(signal.Signals[name])
        process.communicate(timeout=30)
    assert process.returncode == code


def test_verbose_json_is_an_array_and_a_schema_gives_structured_output(cli, model):
    schema = {"type": "object", "properties": {"sheep": {"type": "integer"}}}

    def answer(seen):
        tools = seen.body["tools"]
        [name] = [t["name"] for t in tools if "sheep" in t["input_schema"].get("properties", {})]
        return Call(name, sheep=12)

    model.script(answer)
    done = cli.run("-p", "go", *JSON, "--verbose", "--json-schema", json.dumps(schema), *BYPASS)
    records = json.loads(done.stdout)
    assert_holds(records[0], {"type": "system", "subtype": "init"})
    assert_holds(records[-1], RESULT | {"structured_output": {"sheep": 12}})
    assert json.loads(records[-1]["result"]) == {"sheep": 12}


def test_stream_json(cli, model):
    make_repository(cli)
    model.script(
        Fault(529, headers={"retry-after": "0"}),
        Say(
            Call("Bash", command="touch added; echo more >> edited.txt; rm deleted.sh; echo hi"),
            Call("Bash", command="mkdir denied").with_id("toolu_denied"),
            task("Look").with_id("toolu_task"),
        ),
        "From the sub-agent.",
        "The answer.",
    )
    flags = ["--output-format", "stream-json", "--disallowedTools", "Bash(mkdir *)"]
    records = json_lines(cli.run("-p", "go", *flags, *BYPASS).stdout)
    for record in records:
        assert_holds(record, STAMP | {"session_id": cli.transcripts[0].stem})

    init = {"type": "system", "subtype": "init", "cwd": str(cli.project), "model": MODEL}
    init |= {"tools": list, "mcp_servers": list, "slash_commands": list, "mini_agent_version": str}
    assert_holds(records[0], init | {"permissionMode": "bypassPermissions"})
    retry = {"type": "system", "attempt": 1, "max_retries": int, "retry_delay_ms": int}
    assert_holds(first(records, subtype="api_retry"), retry | {"error": str})

    message = {"id": str, "type": "message", "role": "assistant", "model": MODEL, "usage": USAGE}
    call = {"type": "tool_use", "id": str, "name": "Bash", "input": {"command": str}}
    assert_holds(
        first(records, type="assistant", parent_tool_use_id=None),
        {"message": message | {"content": [call], "stop_reason": "tool_use"}, "timestamp": str},
    )
    assert_holds(
        first(records, type="assistant", parent_tool_use_id="toolu_task"),
        {"message": message | {"content": [{"type": "text", "text": "From the sub-agent."}]}},
    )
    block = {"type": "tool_result", "tool_use_id": str, "content": str, "is_error": False}
    assert_holds(
        first(records, type="user", parent_tool_use_id=None),
        {"message": {"role": "user", "content": [block]}, "tool_use_result": str, "timestamp": str},
    )
    denial = {"tool_name": "Bash", "tool_use_id": "toolu_denied"}
    denial |= {"tool_input": {"command": "mkdir denied"}}
    assert_holds(first(records, type="system", subtype="permission_denied"), denial)

    spent = """inputTokens outputTokens cacheReadInputTokens cacheCreationInputTokens costUSD
        contextWindow"""
    changes = {"added": ["added"], "modified": ["edited.txt"], "deleted": ["deleted.sh"]}
    ending = {
        "subtype": "success",
        "is_error": False,
        "result": "The answer.",
        "stop_reason": "end_turn",
        "terminal_reason": "completed",
        "permission_denials": [denial],
        "modelUsage": {MODEL: dict.fromkeys(spent.split(), NUMBER)},
        "changes": changes | {"available": True},
    }
    assert_holds(records[-1], RESULT | ending)


def test_the_evaluator_compares_runs_that_the_release_made(cli):
    use_command(cli, "mini-agent-eval")
    lay_out(cli, "eval_run")
    comparison = json.loads(cli.run("--compare", "run", "run", *JSON).stdout)
    expected = {"pass_rate": [1, 1], "interval": [[NUMBER, NUMBER]] * 2, "mean": [MEASURES] * 2}
    expected |= {"tasks": {"greet": [1, 1]}, "settings": dict, "left_out": [], "version": 1}
    assert_holds(comparison, expected | {"better": 0, "worse": 0, "p_value": NUMBER})


def test_the_flags_and_json_of_the_evaluator(cli, model, sandbox_works):
    use_command(cli, "mini-agent-eval")
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = sandbox_works("bubblewrap")
    cli.write("tasks/greet/prompt.md", "Write hello.txt")
    cli.write("tasks/greet/check.py", 'from checks import *\nexpect(read("hello.txt"), "Hello")')
    cli.write("tasks/greet/solution/hello.txt", "Hello")
    verdict = json.loads(cli.run("tasks", "--verify", *JSON).stdout)
    assert_holds(verdict, {"version": 1, "faults": {"greet": None}})
    cli.run("tasks", "--no-such-flag", code=1)

    model.script(Call("Write", file_path="hello.txt", content="Hello"), "Done.", "I will not.")
    flags = ["--task=g*", "--tries=2", "--jobs=1", "--out=run", "--check-seconds=30"]
    run = json.loads(cli.run("tasks", *flags, *shared_flags(cli), *JSON).stdout)
    summary = {"pass_rate": 0.5, "interval": [NUMBER, NUMBER], "tasks": 1, "mean": MEASURES}
    summary |= {"passed": 1, "failed": 1, "errors": 0, "not_run": 0}
    one = MEASURES | {"task": "greet", "reason": str, "status": "done", "report": str}
    tries = [one | {"number": 1, "result": "pass"}, one | {"number": 2, "result": "fail"}]
    expected = {"version": 1, "settings": dict, "tasks": {"greet": str}, "tries_per_task": 2}
    assert_holds(run, expected | {"summary": summary, "tries": tries})
    assert json.loads((cli.project / "run/results.json").read_text()) == run
    for name in ("report.html", "transcript.jsonl", "check.txt"):
        assert (cli.project / "run/tries/greet/1" / name).exists()
