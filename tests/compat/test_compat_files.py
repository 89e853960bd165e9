"""Files that the release wrote still work."""

import json

import pytest
from compat_support import (
    BYPASS,
    COMMITTED,
    MANUAL,
    assert_holds,
    files_of,
    lay_out,
    make_repository,
    wait_for_keys,
)

from harness import wait_until
from scripted import Call, Say

pytestmark = pytest.mark.slow

TOUCH_BOTH = Say(Call("Bash", command="touch allowed.txt"), Call("Bash", command="rm kept.txt"))


def sent(cli):
    return json.dumps(cli.last.body["messages"], ensure_ascii=False)


@pytest.fixture
def transcript(cli):
    """It has a sub-agent, then a summary, then a turn, and ends at a paused call."""
    lay_out(cli, "conversation")
    [path] = cli.transcripts
    return path


def test_a_resume_has_the_whole_history_and_runs_the_paused_call(cli, model, transcript):
    before = transcript.read_bytes()
    edit = Call("Edit", file_path="notes.txt", old_string="12", new_string="13")
    model.script(edit, "Resumed.")
    assert cli.run("-c", *BYPASS).stdout == "Resumed.\n"
    assert (cli.project / "ran.txt").read_text() == "ran\n"
    assert "13 sheep" in (cli.project / "notes.txt").read_text()  # it still counts as read
    for words in (
        "The summary of the count.",
        "Shear the sheep",
        "And the café's?",
        "The flock has 12 sheep.",
        "The answer after the summary.",
        "Leave a mark",
    ):
        assert words in sent(cli)
    assert "The answer before the summary." not in sent(cli)
    assert transcript.read_bytes().startswith(before) and cli.transcripts == [transcript]


def test_a_fork_by_id_takes_a_result_for_the_paused_call(cli, model, transcript):
    before = transcript.read_bytes()
    result = [{"type": "tool_result", "tool_use_id": "toolu_paused", "content": "Supplied."}]
    model.script("ok")
    cli.run("--resume", transcript.stem, "--fork-session", "-p", json.dumps(result), *BYPASS)
    assert cli.results[-1] == "Supplied." and not (cli.project / "ran.txt").exists()
    assert transcript.read_bytes() == before and len(cli.transcripts) == 2


def test_the_report_has_the_sub_agent_and_both_sides_of_the_summary(cli, transcript):
    cli.run("--resume", transcript, "--export", "run.html", *MANUAL)
    page = (cli.project / "run.html").read_text()
    for words in ("Delegate.", "before the summary.", "after the summary.", "ran.txt"):
        assert words in page
    assert page.count("The flock has 12 sheep.") >= 2  # one read is only in the sub-agent's file


def lay_out_turns(cli, fixture):
    make_repository(cli)
    for name in COMMITTED:
        (cli.project / name).unlink()
    lay_out(cli, fixture)


def test_undo_takes_back_two_turns_one_at_a_time(cli, model):
    lay_out_turns(cli, "undo")
    original = COMMITTED | {"untracked.txt": "only here\r\n"}
    shown = cli.run("-c", "--interactive", *BYPASS, stdin="/diff\n/undo\n").stdout
    assert "+two" in shown and "+more" in shown
    assert files_of(cli.project) == original | {"edited.txt": "two\n", "new/added.txt": "added\n"}
    assert (cli.project / "deleted.sh").stat().st_mode & 0o777 == 0o755

    model.script("ok")
    cli.run("-c", "--interactive", *BYPASS, stdin="/undo\nAfresh\n")
    assert files_of(cli.project) == original and not (cli.project / "new").exists()
    assert "The first turn" not in sent(cli) and "The second turn" not in sent(cli)


def test_undo_takes_back_a_turn_that_was_killed(cli):
    lay_out_turns(cli, "undo_killed")
    (cli.project / "deleted.sh").chmod(0o755)
    for record in cli.home.rglob("*.open"):
        record.touch()  # its time is the run's last sign of life
    cli.run("-c", "--interactive", *BYPASS, stdin="/undo\n")
    assert files_of(cli.project) == COMMITTED


def test_a_trusted_project_is_still_trusted(cli, model):
    lay_out(cli, "trust")
    cli.write("kept.txt", "")
    model.script(TOUCH_BOTH, "ok")
    cli.run("-p", "go", *MANUAL)
    files = files_of(cli.project)
    assert files["hook-ran.txt"] == "hello\n"
    assert {"server-ran.txt", "allowed.txt", "kept.txt"} <= files.keys()


def test_a_saved_rule_still_allows_its_command_and_no_other(cli, model):
    lay_out(cli, "rules")
    cli.write("kept.txt", "")
    model.script(TOUCH_BOTH, "ok")
    cli.run("-p", "go", *MANUAL)
    assert {"allowed.txt", "kept.txt"} <= files_of(cli.project).keys()


def test_the_up_key_walks_through_the_history(cli, model):
    lay_out(cli, "history")
    model.script("ok")
    child = cli.terminal(*MANUAL)
    try:
        for keys in ("\x1b[A\x1b[A", "\r"):
            wait_for_keys(child)
            child.send(keys)
        wait_for_keys(child)
        wait_until(lambda: model.requests)
    finally:
        child.close(force=True)
    assert 'The café\'s first line\nand its "second"' in cli.last.texts


def test_a_config_with_every_key(cli, model):
    lay_out(cli, "config")
    cli.env = {name: value for name, value in cli.env.items() if "MINI_AGENT_" not in name}
    cli.env["LAB_KEY"] = "the-dummy-lab-key"
    book = cli.write("~/shelf/book.txt", "On the shelf.")
    cli.write("kept.txt", "")
    usage = {"input_tokens": 1000, "output_tokens": 100, "cache_read_input_tokens": 200}
    model.script(
        Say(Call("Read", file_path=str(book)), *TOUCH_BOTH.calls, usage=usage),
        Say(Call("LS"), usage=usage),
    )
    result = json.loads(cli.run("-p", "go", "--output-format", "json", code=3).stdout)
    spent = {"contextWindow": 64000, "costUSD": pytest.approx(0.0026)}
    assert_holds(result, {"subtype": "error_max_turns", "modelUsage": {"openai/lab-7b": spent}})
    assert cli.last.path == "/lab/v1/chat/completions"
    assert cli.last.headers["authorization"] == "Bearer the-dummy-lab-key"
    assert_holds(cli.last.body, {"model": "lab-7b", "temperature": 0.5})
    assert 1234 in cli.last.body.values()
    assert "The configured prompt." in cli.last.system
    assert "The configured ending." in cli.last.system
    assert "Read" in cli.last.tools and "WebSearch" not in cli.last.tools
    assert "On the shelf." in cli.results[0]
    assert {"server-ran.txt", "allowed.txt", "kept.txt"} <= files_of(cli.project).keys()
