"""Keys, pastes and the terminal's modes, in a real pty."""

import os
import signal
import threading

import pytest
from emulator import UP, Window, pasted

from harness import KEY, Puppet, is_running, wait_until
from scripted import Call, Say

pytestmark = pytest.mark.slow

SLOW = pytest.mark.slow
PASTE = "/exit\n\tindented\n!touch ran"


def test_a_paste_is_one_prompt_and_keys_edit_whole_characters(cli, model):
    model.fallback = lambda seen: "Noted."
    long = "".join(f"line {number} é\n" for number in range(3000))
    window = Window(cli)
    window.enter(pasted(PASTE))
    window.enter(PASTE.replace("\n", "\r"))  # from a terminal that does not mark pastes
    window.enter(f"see {pasted(long)} there")
    window.enter(UP)
    window.enter("日本\x7f")
    window.type("one\\\rtwo\x1b\rthree\nfour\x1b[13;2ufive\x1b[27;2;13~six\r")
    window.until(lambda: len(model.requests) == 6)
    window.leave()
    lines = "one\ntwo\nthree\nfour\nfive\nsix"
    around = f"see {long} there"
    assert cli.last.words == [PASTE, PASTE, around, around, "日", lines]
    assert "3,000 lines" in window.text and "line 2999" not in window.text


def test_the_menu_completes_and_shift_tab_changes_the_mode(cli, model):
    cli.write("my notes/first.txt", "the gist")
    cli.write(".claude/commands/greet.md", "Say hello to $ARGUMENTS")
    model.fallback = lambda seen: "Noted."
    window = Window(cli, "--permission-mode", "auto")
    window.at_prompt()
    window.type("read @frst")
    window.see("▸ @my\\ notes/first.txt")
    window.type("\r")
    window.at_prompt("> read @my\\ notes/first.txt")
    window.type("\r")
    window.see("[tokens: ")
    assert "the gist" in str(cli.last.texts)
    window.type("/he")
    window.see("Show this list")
    window.type("\x15/effort h")
    window.see("▸ high")
    window.type("\x15")
    for mode in ("plan", "manual", "acceptEdits"):
        window.type("\x1b[Z")
        window.see(f"{mode} mode · claude-sonnet")
    window.enter("/gre\tAda")
    window.leave()
    assert cli.last.texts[-1].startswith("Say hello to Ada")


def test_words_steer_the_run_and_answer_no_question(cli, model):
    go_on = threading.Event()
    model.script(Say(Call("Bash", command="touch made"), pause=go_on), "Left it.")
    window = Window(cli, "--permission-mode", "manual")
    window.at_prompt()
    window.type("go\r")
    window.see("Working")
    window.type("y\r")
    window.see("waiting: y")
    window.type("/cost\r")
    window.see("No model has been called")
    window.type("/clear\r")
    window.see("waiting: /clear")
    window.type("half a thought")
    window.see("half a thought")
    go_on.set()
    window.at_prompt("[y/n/a]")
    window.type("\r")  # approves nothing either
    window.until(lambda: window.text.count("[y/n/a]") == 2)
    window.type("n\r")
    window.see("This is a new conversation")
    window.at_prompt("> half a thought")
    window.type("\x03")
    window.leave()
    assert not (cli.project / "made").exists()
    assert cli.last.texts[-1] == "y" and len(model.requests) == 2
    assert "  $ touch made · not run" in window.lines and "waiting" not in window.text


@pytest.mark.bypass
def test_esc_and_ctrl_c_stop_a_command_a_server_call_and_a_question(cli, model):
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
            window.see("waiting: not yet")
        window.type("\x1bs" if sign == "early-2" else "\x03" if count == 2 else "\x1b")
        window.until(lambda count=count: window.text.count("Interrupted.") == count)
        if sign == "early-2":
            window.at_prompt("  s")
            assert "> not yet" in window.lines and "     early-2" in window.lines
            window.type("\x03")
    assert not is_running(int((cli.project / "pid").read_text()))
    window.enter("again", then="Done.")
    window.leave()
    assert cli.results[-1] == "still here" and len(puppet.requests("initialize")) == 1


def test_ctrl_z_gives_the_terminal_back_and_fg_restores_the_line(cli, model):
    model.script("Noted.")
    cli.env["PS1"] = "shell:"
    window = Window(cli, command=["sh", "-i"])  # unlike bash, dash mends no modes itself
    window.at_prompt("shell:")
    window.type(f"{cli.command[0]}\r")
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
    assert window.ended() == 0 and cli.last.words == ["half and half"]


def test_a_signal_in_a_turn_leaves_the_terminal_as_it_was(cli, model):
    model.script(Say("So far", pause=threading.Event()))
    window = Window(cli, "-p", "go", "--interactive")
    window.see("So far")
    window.child.kill(signal.SIGTERM)
    assert window.ended() == 143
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
    assert cli.last.words == ["y"] and not (cli.project / "trusted").exists()


@SLOW
def test_readline_edits_the_line_and_keeps_the_history(cli, model):
    model.fallback = lambda seen: "Noted."
    window = Window(cli, "--line-editor", "readline")
    window.enter("orld\x01w")
    window.enter(UP)
    window.leave()
    assert cli.last.words == ["world", "world"]


def test_a_start_that_fails_behind_the_prompt_ends_it_at_once(cli):
    window = Window(cli, "--mcp", "false")
    assert window.ended() == 1
    assert "\nmini-agent: MCP server false failed" in window.text


def test_a_notice_never_garbles_the_line(cli, model):
    typed = "half"
    model.script("Noted.")
    server = cli.write("~/late", "#!/bin/sh\nuntil [ -e go ]; do sleep 0.02; done")
    server.chmod(0o700)
    window = Window(cli, "--mcp", "builtin", "--mcp", server, columns=200)
    window.at_prompt()
    window.type(typed)
    window.at_prompt(f"> {typed}")
    cli.write("go", "")
    window.see("late failed")
    window.at_prompt(f"> {typed}")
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
    assert cli.last.words[0] == "begun and ended"
    history = cli.home / ".local/state/mini-agent/history.jsonl"
    assert "and ended" in history.read_text() and KEY not in history.read_text()
    assert history.stat().st_mode & 0o777 == 0o600


SLOW_IMPORT = """
import os, sys, time

def wait(event, arguments):
    while event == "import" and arguments[0] == "mini_agent" and not os.path.exists("go"):
        open("loading", "w").close()
        time.sleep(0.01)

sys.addaudithook(wait)
"""


@pytest.fixture
def loading(cli):
    """A window whose program cannot finish loading until the file `go` is made."""
    cli.write("~/site/sitecustomize.py", SLOW_IMPORT)
    cli.env["PYTHONPATH"] = str(cli.home / "site")
    window = Window(cli)
    window.see(">")
    wait_until((cli.project / "loading").exists)
    return window


def test_keys_typed_while_it_loads_are_shown_and_kept(cli, model, loading):
    model.fallback = lambda seen: "Noted."
    long = "".join(f"line {number} é\n" for number in range(1000))
    loading.type("helo\x7flo wörld")
    loading.see("> hello wörld")
    loading.type(f" {pasted(long)} end")
    loading.see("line 999 é  end")
    cli.write("go", "")
    loading.see("Ctrl-D leaves")
    loading.type("!\r")
    loading.see("Noted.")
    loading.leave()
    assert cli.last.words == [f"hello wörld {long} end!"]
    assert loading.text.count("hello wörld") == 1


def test_up_while_it_loads_recalls_the_last_entry(cli, model, loading):
    model.script("Noted.")
    cli.write("~/.local/state/mini-agent/history.jsonl", '"earlier"\n')
    loading.type(f"{UP} too")
    loading.see(" too")
    cli.write("go", "")
    loading.see("> earlier too")
    loading.type("\r")
    loading.see("Noted.")
    loading.leave()


def test_lines_entered_while_it_loads_stay_apart(cli, model, loading):
    model.script("Noted.")
    for line in ("/cost", "hello"):
        loading.type(line)
        loading.at_prompt(f"> {line}")
        loading.type("\r")
        loading.at_prompt()
    cli.write("go", "")
    loading.see("Noted.")
    loading.leave()
    assert cli.last.words == ["hello"] and "No model has been called" in loading.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_while_it_loads_leaves_the_terminal_as_it_was(loading, number):
    loading.type("\x03") if number == signal.SIGINT else loading.child.kill(number)
    assert loading.ended() == 128 + number


def test_a_script_at_a_terminal_shows_no_prompt(cli, model):
    model.script("One.", "Two.")
    cli.run("-p", "first")
    window = Window(cli, "-cp", "second")
    assert window.ended() == 0 and window.text.endswith("Two.") and b"> " not in window.raw
