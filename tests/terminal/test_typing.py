"""Keys, pastes and the terminal's modes, in a real pty."""

import os
import signal
import subprocess
import sys
import threading

import pytest
from emulator import UP, Window, pasted

from harness import KEY, Puppet, is_running, wait_until
from scripted import Call, Say

SLOW = pytest.mark.slow
PASTE = "/exit\n\tindented\n!touch ran"


@pytest.fixture(params=["readline", pytest.param("libedit", marks=SLOW)])
def either_readline(request, cli):
    """libedit has readline's interface, and Python tells which of the two it has been given."""
    if request.param == "libedit":
        cli.env["LD_PRELOAD"] = "libedit.so.2"
        probe = [sys.executable, "-c", "import readline; print(readline.__doc__)"]
        assert b"libedit" in subprocess.check_output(probe, env=cli.env), "install libedit2"


def test_a_paste_is_one_prompt_and_keys_edit_whole_characters(cli, model, either_readline):
    model.fallback = lambda seen: "Noted."
    long = "".join(f"line {number} é\n" for number in range(3000))
    window = Window(cli)
    window.enter(pasted(PASTE))
    window.enter(PASTE.replace("\n", "\r"))  # from a terminal that does not mark pastes
    window.enter(f"see {pasted(long)} there")
    window.enter(UP)
    window.enter("日本\x7f")
    window.type("one\\\r")
    window.at_prompt("…")
    window.type(b"tw\xffo\x1b\rthree\r")
    window.until(lambda: len(model.requests) == 6)
    window.leave()
    around = f"see {long} there"
    assert cli.last.texts == [PASTE, PASTE, around, around, "日", "one\ntw\ufffdo\nthree"]
    assert "3,000 lines" in window.text and "line 2999" not in window.text


def test_tab_completes_commands_and_paths(cli, model, either_readline):
    cli.write("my notes/first.txt", "the gist")
    cli.write(".claude/commands/greet.md", "Say hello to $ARGUMENTS")
    model.fallback = lambda seen: "Noted."
    window = Window(cli)
    window.enter("read @my\tf\t")
    assert "the gist" in cli.last.texts[1]
    window.enter("/hel\t", then="/greet")
    window.enter("/gre\tAda")
    window.leave()
    assert cli.last.texts[-1].startswith("Say hello to Ada")


def test_what_is_typed_ahead_answers_no_question_and_is_the_next_prompt(
    cli, model, either_readline
):
    go_on = threading.Event()
    model.script(Say(Call("Bash", command="touch made"), pause=go_on), "Left it.", "Yes what?")
    window = Window(cli, "--permission-mode", "manual")
    window.at_prompt()
    window.type("go\r")
    window.see("Working")
    window.type("y\r")
    window.see("next: y")
    window.type("half a thought")
    window.see("half a thought")
    go_on.set()
    window.at_prompt("[y/n/a]")
    window.type("\r")  # approves nothing either
    window.until(lambda: window.text.count("[y/n/a]") == 2)
    window.type("n\r")
    window.at_prompt("> half a thought")
    window.type("\x03")
    window.leave()
    assert not (cli.project / "made").exists()
    assert cli.last.texts == ["go", "y"] and "[BLOCKED: " in window.text


def test_ctrl_c_stops_a_command_a_server_call_and_a_question(cli, model):
    puppet = Puppet(cli, tools={"slow": {"reply": "hang"}, "quick": {"reply": "still here"}})
    command = Call("Bash", command="echo $$ > pid; echo early-$((1+1)); sleep 100")
    plan = Call("ExitPlanMode", plan="A plan")
    model.script(command, Call("slow"), plan, Call("quick"), "Done.")
    window = Window(cli, *puppet.flags)
    for count, sign in enumerate(("early-2", ">> slow", "[y/n]"), 1):
        window.at_prompt()
        window.type("go\r")
        window.see(sign)
        if sign == "early-2":
            window.type("not yet\r")
            window.see("next: not yet")
        window.type("\x03")
        window.until(lambda count=count: window.text.count("Interrupted.") == count)
        if sign == "early-2":
            window.at_prompt("> not yet")
            window.type("\x15")
    assert not is_running(int((cli.project / "pid").read_text()))
    window.enter("again", then="Done.")
    window.leave()
    assert cli.results[-1] == "still here" and len(puppet.requests("initialize")) == 1


def test_ctrl_z_gives_the_terminal_back_and_fg_restores_the_line(cli, model, either_readline):
    model.script("Noted.")
    preload = f"LD_PRELOAD={cli.env.pop('LD_PRELOAD', '')}"
    cli.env["PS1"] = "shell:"
    window = Window(cli, command=["sh", "-i"])  # unlike bash, dash mends no modes itself
    window.at_prompt("shell:")
    window.type(f"{preload} {cli.command[0]}\r")
    window.at_prompt()
    window.type("half")
    window.at_prompt("> half")
    window.type("\x1a")
    window.until(lambda: window.cursor_line == "shell:")
    assert window.has_usual_modes
    window.type("fg\r")
    window.at_prompt("> half")
    assert not window.has_usual_modes
    window.type(" and half\r")
    window.see("Noted.")
    window.at_prompt()
    window.type("\x04")
    window.at_prompt("shell:")
    window.type("exit\r")
    assert window.ended() == 0 and cli.last.texts == ["half and half"]


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGQUIT, marks=SLOW)])
def test_a_signal_in_a_turn_leaves_the_terminal_as_it_was(cli, model, number):
    model.script(Say("So far", pause=threading.Event()))
    window = Window(cli, "-p", "go", "--interactive")
    window.see("So far")
    window.child.kill(number)
    assert window.ended() == (143 if number == signal.SIGTERM else None)
    assert "Working" not in window.text


@SLOW
def test_a_closed_window_ends_the_program(cli):
    window = Window(cli)
    window.at_prompt()
    os.close(window.child.child_fd)
    window.child.ptyproc.closed = True
    wait_until(lambda: not is_running(window.child.pid))


def test_a_question_before_the_first_prompt_takes_nothing_typed_earlier(cli, model):
    model.script("Noted.")
    hooks = [{"hooks": [{"type": "command", "command": "touch trusted"}]}]
    cli.set_up(hooks={"SessionStart": hooks})
    window = Window(cli)
    window.type("y\r")
    window.at_prompt("[y/n]")
    window.type("n\r")
    window.see("Noted.")
    window.leave()
    assert cli.last.texts == ["y"] and not (cli.project / "trusted").exists()


@SLOW
def test_ctrl_c_is_not_missed_just_as_the_prompt_appears(cli, either_readline):
    window = Window(cli)
    for count in range(300):
        window.until(lambda count=count: window.raw.count(b"> ") > count)
        window.type("\x03")
    window.until(lambda: window.raw.count(b"> ") > 300)
    window.leave()


def test_a_start_that_fails_behind_the_prompt_ends_it_at_once(cli):
    window = Window(cli, "--mcp", "false")
    assert window.ended() == 1
    assert "\nmini-agent: MCP server false failed" in window.text


@pytest.mark.parametrize("typed", ["", pytest.param("half", marks=SLOW)])
def test_a_notice_never_garbles_the_line(cli, model, typed, either_readline):
    model.script("Noted.")
    server = cli.write("~/late", "#!/bin/sh\nuntil [ -e go ]; do sleep 0.02; done; touch gone")
    server.chmod(0o700)
    window = Window(cli, "--mcp", "builtin", "--mcp", server, columns=200)
    window.at_prompt()
    window.type(typed)
    window.at_prompt(f"> {typed}".strip())
    cli.write("go", "")
    window.until((cli.project / "gone").exists if typed else lambda: "late failed" in window.text)
    window.at_prompt(f"> {typed}".strip())
    window.type(" done\r")
    window.see("Noted.")
    window.leave()
    assert f"> {typed} done" in window.lines
    assert any(line.startswith("MCP server late failed") for line in window.lines)


def test_the_editor_gets_the_terminal_and_history_keeps_no_key(cli, model):
    model.fallback = lambda seen: "Noted."
    cli.env["EDITOR"] = """sh -c 'printf "text? "; read words; echo " $words" >> "$0"'"""
    window = Window(cli)
    window.at_prompt()
    window.type("/editor begun\r")
    window.at_prompt("text?")
    assert window.has_usual_modes
    window.type("and ended\r")
    window.see("Noted.")
    window.enter(f"my key is {KEY}")
    window.leave()
    assert cli.last.texts[0] == "begun and ended"
    history = cli.home / ".local/state/mini-agent/history.jsonl"
    assert "and ended" in history.read_text() and KEY not in history.read_text()
    assert history.stat().st_mode & 0o777 == 0o600
