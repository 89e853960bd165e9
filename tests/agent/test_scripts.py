"""-p, piped stdin and exit codes."""

import json
import subprocess
import sys

import pytest

from harness import KEY, MODELS
from scripted import Call, Fault, Say

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
THROUGH_LITELLM = [("gemini", ""), ("anthropic", "litellm"), ("chat", "litellm")]
ROUTES = [(api, "") for api in MODELS if api != "gemini"]
ROUTES += [pytest.param(*route, marks=pytest.mark.slow) for route in THROUGH_LITELLM]


@pytest.mark.parametrize(("api", "route"), ROUTES)
def test_fixes_a_failing_test_and_prints_only_the_answer(cli, model, project, api, route):
    cli.use(api)
    cli.env["MINI_AGENT_ROUTE"] = route
    cli.env["TESTS_PYTHON"] = sys.prefix  # under /tmp, the sandbox shows what a variable names
    cli.git("init", "-q")
    cli.write("calc.py", "def add(a, b):\n    return a - b\n\nNAME = 'x'\n")
    cli.write("check.py", "from calc import add\nassert add(2, 3) == 5\nprint('passed')\n")
    test = Call("Bash", command=f"{sys.executable} -B check.py")
    model.script(
        Say("Looking.", test, thinking="Run it first."),
        Say(Call("Grep", pattern="def add"), Call("Read", file_path="calc.py")),
        Say(
            Call("Edit", file_path="calc.py", old_string="a - b", new_string="a + b"),
            Call("Edit", file_path="calc.py", old_string="'x'", new_string="'y'"),
            test,
        ),
        "Fixed.",
    )
    done = cli.run("-p", "fix the failing test")
    assert done.stdout == "Fixed.\n"
    assert (project / "calc.py").read_text() == "def add(a, b):\n    return a + b\n\nNAME = 'y'\n"
    failed, found, read, _, _, passed = cli.results
    assert failed.startswith("Exit code 1") and "AssertionError" in failed
    assert "calc.py" in found and "a - b" in read and passed == "passed"
    assert cli.last.api == api


@pytest.mark.slow
def test_gemini_signatures_survive_a_resume(cli, model):
    cli.use("gemini")
    model.script(Say(Call("Bash", command="echo one"), thinking="Hm."), "Done.")
    assert cli.turn("go", execute_tools=False).status == "paused"
    assert cli.turn(continue_=True).text == "Done."
    [signed] = [p for c in cli.last.body["contents"] for p in c["parts"] if "thoughtSignature" in p]
    assert signed["thoughtSignature"] in cli.transcripts[0].read_text()


@pytest.mark.parametrize(
    ("args", "stdin", "expected"),
    [
        (["-p", "explain"], "some log\n", "explain\nsome log"),
        ([], "only piped\n", "only piped"),
        (["-p"], "\ufeffpiped\r\nlines", "piped\nlines"),
        (["-p", "[bug] fix it"], None, "[bug] fix it"),
        (["-p", "--verbose", "put last"], None, "put last"),
        (["-p", "[1, 2]"], None, "[1, 2]"),
        (["-p", "[]"], None, "[]"),
        (["-p", "see"], '[{"type":"text","text":"x"}]', 'see\n[{"type":"text","text":"x"}]'),
    ],
)
def test_the_prompt_comes_from_the_argument_and_stdin(cli, model, args, stdin, expected):
    model.script("ok")
    cli.run(*args, stdin=stdin)
    assert cli.last.words == [expected]


def test_a_json_list_is_taken_as_blocks(cli, model):
    source = {"type": "base64", "media_type": "image/png", "data": PIXEL}
    blocks = [{"type": "text", "text": "what is it?"}, {"type": "image", "source": source}]
    model.script("A pixel.")
    cli.run("-p", json.dumps(blocks))
    assert (cli.last.words, cli.last.images) == (["what is it?"], 1)


def test_a_silent_stdin_is_given_up(cli, model):
    model.script("ok")
    with cli.start("-p", "hi", stdin=subprocess.PIPE) as process:
        assert process.stdout.read() == "ok\n"
        assert "--wait-for-stdin" in process.stderr.read()


def test_a_model_error_exits_1_without_a_question(cli, model):
    model.script(Fault(401, f"invalid x-api-key {KEY}"))
    line = cli.fails("-p", "hi")
    assert "401" in line and KEY not in line
    assert len(model.requests) == 1


def test_unknown_tools_and_wrong_arguments_get_useful_errors(cli, model):
    model.script(Say(Call("Reed", file_path="a"), Call("Read", path="a")), "Sorry.")
    cli.run("-p", "go")
    unknown, wrong = cli.last.results
    assert unknown.is_error and "Reed" in unknown.text and "Read" in unknown.text
    assert wrong.is_error and "file_path" in wrong.text


def test_an_answer_that_hits_the_output_limit_is_continued(cli, model):
    model.script(Say("The first ha", stop="max_tokens"), "lf, and the rest.")
    assert cli.run("-p", "go").stdout == "The first half, and the rest.\n"


def test_an_answer_that_never_ends_is_not_passed_off_as_whole(cli, model):
    model.fallback = lambda seen: Say("more", stop="max_tokens")
    assert cli.run("-p", "go", code=3).stdout == ""


@pytest.mark.parametrize("args", [["--help"], ["-p", "go"]])
def test_slow_libraries_stay_unimported(cli, model, args):
    cli.env["PYTHONPROFILEIMPORTTIME"] = "1"
    model.script(Say(Call("Bash", command="true"), Call("Glob", pattern="*")), "ok")
    imported = {line.split("|")[-1].strip() for line in cli.run(*args).stderr.splitlines()}
    assert "typedefs" in imported
    assert not imported & {"litellm", "mcp", "rich", "jinja2"}
    unused = {"terminal", "commands", "json_output", "worktree", "acp"}
    assert not imported & {f"minikit.fronts.{name}" for name in unused}


WATCH_SOCKETS = """
import sys
def watch(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        print("NETWORK", args[1][0] if event == "socket.connect" else args[0], file=sys.stderr)
sys.addaudithook(watch)
import mini_agent
from minikit.launch import main
main()
"""


@pytest.mark.parametrize("route", ["direct", pytest.param("litellm", marks=pytest.mark.slow)])
def test_only_the_model_is_contacted_and_no_dotenv_is_read(cli, model, route):
    cli.command = [sys.executable, "-c", WATCH_SOCKETS]
    cli.env["MINI_AGENT_ROUTE"] = route
    cli.write(".env", "STRAY=from-dotenv\n")
    model.script(Call("Bash", command="env"), "ok")
    lines = cli.run("-p", "go").stderr.splitlines()
    assert {line for line in lines if line.startswith("NETWORK")} == {"NETWORK 127.0.0.1"}
    assert not any(word in cli.results[0] for word in ("STRAY", "LITELLM", "TIKTOKEN", KEY))


def test_the_command_works_beside_modules_with_our_names(cli, model):
    for name in ("adapter", "typedefs", "core_tools"):
        cli.write(f"{name}.py", "")
    model.script("ok")
    assert cli.run("-p", "hi").stdout == "ok\n"


@pytest.mark.parametrize("name", ["adapter", "typedefs"])
def test_a_script_that_shadows_our_modules_is_told_so(cli, name):
    cli.write(f"{name}.py", "")
    script = cli.write("app.py", "import mini_agent")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert f"{name}.py shadows mini-agent's own module" in done.stderr


def test_an_edit_forgives_spacing_within_a_line_and_says_so(cli, model):
    path = cli.write("config.py", "HOST = 1\nPORT = 8080  # mine\n")
    edit = Call("Edit", file_path="config.py", old_string="PORT=8080", new_string="PORT=9000")
    model.script(Call("Read", file_path="config.py"), edit, "ok")
    cli.turn("go")
    assert (
        path.read_text() == "HOST = 1\nPORT=9000  # mine\n" and "only by ignoring" in cli.results[1]
    )
