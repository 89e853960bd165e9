"""`--best-of`: attempts side by side, in real copies and sandboxes."""

import asyncio
import json
import os
import shutil
import signal
import sys
import threading
from collections import deque
from pathlib import Path

import pytest

from harness import task, wait_until
from mini_agent import Answer, Asked, Attempt
from minikit.host.attempts import contest
from scripted import Call, Fault, Say

pytestmark = pytest.mark.slow

A, B, C = "claude-sonnet-4-5", "claude-opus-4-5", "claude-haiku-4-5"
CHECK = "sh test_sum.sh"
FIX = "echo 'echo 4' > sum.sh"
LONG_FIX = "printf '# the sum\\n# of two and two\\necho 4\\n' > sum.sh"


@pytest.fixture(autouse=True)
def broken(cli, sandbox_works):
    sandbox_works("bubblewrap")
    cli.write("sum.sh", "echo 5\n")
    cli.write("test_sum.sh", 'test "$(sh sum.sh)" = 4\n')
    cli.write(".gitignore", "build/\n")
    cli.git("init")
    cli.git("add", ".")
    cli.git("commit", "-m", "Start")
    yield
    wait_until(lambda: not copies(cli))


def copies(cli):
    return list(cli.home.glob(".local/state/mini-agent/attempts/*"))


def bash(command):
    return Call("Bash", command=command)


def scripts(model, by_model):
    """Each model has its own steps, and says that it is done when they have run out."""
    queues = {name: deque(steps) for name, steps in by_model.items()}

    def reply(seen):
        step = queues[seen.model].popleft() if queues[seen.model] else f"Done by {seen.model}."
        return step(seen) if callable(step) else step

    model.fallback = reply
    return ",".join(by_model)


def files_of(folder):
    paths = (path for path in folder.rglob("*") if ".git" not in path.parts)
    return {
        path.relative_to(folder): (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in paths
    }


def results(outcome):
    return [attempt.result for attempt in outcome.attempts]


def test_the_smallest_passing_change_wins_goes_on_and_can_be_undone(cli, model):
    edit = Call("Edit", file_path=f"{cli.project}/sum.sh", old_string="5", new_string="4")
    again = Call("Edit", file_path="sum.sh", old_string="4", new_string="$((2 + 2))")
    steps = {A: [bash(LONG_FIX)], B: [Call("Read", file_path="sum.sh"), edit], C: []}
    flags = ("--best-of", scripts(model, steps), "--check", CHECK, "--output-format", "json")
    done = cli.run("-p", "Mend it", *flags)
    result = json.loads(done.stdout)
    assert result["result"] == f"Done by {B}."
    assert (cli.project / "sum.sh").read_text() == "echo 4\n"
    assert result["changes"]["modified"] == ["sum.sh"]
    rows = [(each["model"], each["result"], each["is_winner"]) for each in result["attempts"]]
    assert rows == [(A, "passed", False), (B, "passed", True), (C, "failed the check", False)]
    assert result["total_cost_usd"] == pytest.approx(sum(a["cost_usd"] for a in result["attempts"]))
    assert "passed, won" in done.stderr and "+1 -1 in 1 file" in done.stderr
    assert not copies(cli) and len(cli.transcripts) == 1
    assert "mini-agent/attempts" not in cli.transcripts[0].read_text()

    model.script(again, "Edited.")  # with no new Read, since the winner's counts
    cli.run("-c", "-p", "Spell it out")
    assert (cli.project / "sum.sh").read_text() == "echo $((2 + 2))\n"
    assert f"Done by {B}." in str(cli.last.body) and f"Done by {A}." not in str(cli.last.body)
    cli.run("-c", "-p", "/undo")
    cli.run("-c", "-p", "/undo")
    assert cli.git("status", "--porcelain") == ""

    loser = result["attempts"][0]
    cli.git("apply", loser["patch_path"])
    assert "two and two" in (cli.project / "sum.sh").read_text()
    model.script("Yes.")
    cli.run("--resume", loser["transcript_path"], "-p", "Are you there?")
    assert f"Done by {A}." in str(cli.last.body)


def test_only_the_winners_losses_are_announced(cli, model):
    cli.write("draft", "mine\n")
    steps = {A: [bash("echo echo 4 > sum.sh")], B: [bash("rm draft")]}
    done = cli.run("-p", "Mend it", "--best-of", scripts(model, steps), "--check", CHECK)
    assert "passed, won" in done.stderr and "/undo brings" not in done.stderr


def test_changed_tests_count_only_if_the_pass_depends_on_them(cli, model):
    steps = {
        A: [bash("echo true > test_sum.sh")],
        B: [bash(f"{LONG_FIX}; echo 'test -s sum.sh' >> test_sum.sh")],
    }
    outcome = cli.turn("Mend it", best_of=scripts(model, steps), check=CHECK)
    assert results(outcome) == ["changed tests", "passed"]
    assert outcome.changes.modified == ["sum.sh", "test_sum.sh"]
    assert "test -s" in (cli.project / "test_sum.sh").read_text()


def test_a_cached_test_does_not_hide_that_it_was_changed(cli, model):
    cli.write("test_it.py", "assert 4 == 5\n")
    steps = {A: [bash("sed -i s/5/4/ test_it.py")], B: [Fault(401, "Bad key")]}
    check = f"{os.path.realpath(sys.executable)} -S -c 'import test_it'"
    outcome = cli.turn("Go", best_of=scripts(model, steps), check=check, permission_mode="auto")
    assert results(outcome) == ["changed tests", "failed"]


def test_a_winner_that_needed_ignored_files_is_no_success(cli, model):
    steps = {A: [bash("mkdir build; echo 4 > build/n; echo 'cat build/n' > sum.sh")], B: []}
    outcome = cli.turn("Mend it", best_of=scripts(model, steps), check=CHECK)
    assert (outcome.status, outcome.reason) == ("failed", "check")
    assert outcome.changes.modified == ["sum.sh"]
    assert "project is unchanged" not in cli.transcripts[0].read_text()


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_subfolder_keeps_its_repositorys_ignore_rules(cli, model, is_ignored):
    rules = "*.log\n!kept.log\n/*/out/\n/other/new\n**/deep/x\n"
    cli.write(".gitignore", rules + "app/\n" * is_ignored)
    cli.git("add", "-f", cli.write("app/tracked.log", "old\n"))
    cli.project /= "app"
    names = ["a.log", "deep/x", "kept.log", "new", "out/a"]
    work = bash(f"mkdir out deep; echo new | tee tracked.log {' '.join(names)}")
    outcome = cli.turn("Go", best_of=scripts(model, {A: [work], B: [work]}), check="true")
    applied = [name for name in names if (cli.project / name).exists()]
    assert applied == (names if is_ignored else ["kept.log", "new"])
    assert (cli.project / "tracked.log").read_text() == "new\n"
    assert outcome.attempts[0].files == outcome.attempts[1].files


def test_in_a_subfolder_the_rest_of_the_repository_can_only_be_read(cli, model):
    cli.write(".env", "OWN_TOKEN=zq8Xv31LmNp0Rt7Yw4Kd9\n")
    cli.write("app/look.sh", "cat ../sum.sh ../.env; echo x > ../sum.sh; echo 'echo 5' > mine")
    top, cli.project = cli.project, cli.project / "app"
    best_of = scripts(model, {A: [bash("sh look.sh")], B: []})
    outcome = cli.turn("Go", best_of=best_of, check="cmp mine ../sum.sh")
    assert (results(outcome), outcome.changes.added) == (["passed", "failed the check"], ["mine"])
    assert (top / "sum.sh").read_text() == "echo 5\n"
    assert "zq8Xv31" not in str([seen.body for seen in model.requests])


def test_secrets_stay_masked_outside_git_and_in_added_folders(cli, model):
    shutil.rmtree(cli.project / ".git")
    cli.write(".env", "OWN_TOKEN=zq8Xv31LmNp0Rt7Yw4Kd9\n")
    added = cli.write("~/shared/.env", "OTHER_TOKEN=hB5tWc72JsQe9Ux1Mg6Za\n")
    best_of = scripts(model, {A: [bash(f"cat .env {added}; git ls-files")], B: []})
    cli.turn("Go", best_of=best_of, check="true", add_dir=added.parent, permission_mode="auto")
    [seen] = [seen.results[0].text for seen in model.requests if seen.results]
    assert seen.count("[masked") == 2
    assert ".env" not in seen.splitlines()  # which is what masks it in a job


def test_a_winner_that_cannot_be_applied_outlasts_an_unkept_conversation(cli, model, tmp_path):
    def meanwhile(_):
        cli.write("sum.sh", "mine\n")
        return bash(FIX)

    cli.env["TMPDIR"] = str(tmp_path)
    flags = ("--best-of", scripts(model, {A: [meanwhile], B: []}), "--check", CHECK)
    done = cli.run("-p", "Mend it", *flags, "--no-session-persistence", code=1)
    assert "+echo 4" in Path(done.stderr.split()[-1]).read_text()


def test_an_unreadable_file_is_named(cli):
    if os.getuid() == 0:
        cli.command[:0] = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    (path := cli.write("data/db", "")).chmod(0)
    done = cli.run("-p", "Go", "--best-of", "2", "--check", "true", code=1)
    assert f"Make {path} readable" in done.stderr


def test_doing_nothing_does_not_win_a_check_that_passed_before(cli, model):
    outcome = cli.turn("Mend it", best_of=scripts(model, {A: [], B: [bash(FIX)]}), check="true")
    assert [each.is_winner for each in outcome.attempts] == [False, True]


def test_if_none_passes_nothing_is_applied(cli, model):
    steps = {A: [Fault(401, "Bad key")], B: [bash("echo 'echo 6' > sum.sh")]}
    outcome = cli.turn("Mend it", best_of=scripts(model, steps), check=CHECK)
    assert (outcome.status, outcome.reason) == ("failed", "check")
    assert results(outcome) == ["failed", "failed the check"]
    assert "+echo 6" in outcome.attempts[1].patch_path.read_text()
    assert cli.git("status", "--porcelain") == ""


def test_a_hanging_attempt_is_left_behind(cli, model, monkeypatch):
    monkeypatch.setattr(contest, "LEAST_GRACE_SECONDS", 0)
    steps = {A: [Fault.stalled()], B: [bash(FIX)], C: [bash("sleep 600")]}
    outcome = cli.turn("Mend it", best_of=scripts(model, steps), check=CHECK)
    assert (outcome.status, results(outcome)) == ("done", ["stopped", "passed", "stopped"])


def test_those_that_finish_within_max_seconds_are_judged(cli, model):
    best_of = scripts(model, {A: [Fault.stalled()], B: [bash(FIX)]})
    outcome = cli.turn("Mend it", best_of=best_of, check=CHECK, max_seconds=25)
    assert (outcome.status, results(outcome)) == ("done", ["stopped", "passed"])


def test_limits_cover_all_attempts_together(cli, model):
    model.fallback = lambda _: bash(f"echo {len(model.requests)}")
    outcome = cli.turn("Mend it", best_of=3, check=CHECK, max_turns=5)
    assert (outcome.status, outcome.reason, len(model.requests)) == ("limit", "max_turns", 5)


@pytest.mark.parametrize("name", ["sum.sh", "new.txt", "other.txt"])
def test_the_winner_is_applied_whole_or_not_at_all(cli, model, name):
    def meanwhile(_):
        cli.write(name, "mine\n")
        os.utime(cli.project / "sum.sh")
        return bash(f"{FIX}; echo new > new.txt")

    outcome = cli.turn("Mend it", best_of=scripts(model, {A: [meanwhile], B: []}), check=CHECK)
    assert (cli.project / name).read_text() == "mine\n"
    if name == "other.txt":
        assert (outcome.status, outcome.changes.added) == ("done", ["new.txt"])
    else:
        assert (outcome.status, outcome.reason) == ("failed", "conflict")
        assert name in outcome.text and str(outcome.attempts[0].patch_path) in outcome.text
        assert cli.git("status", "--porcelain").split()[1:] == [name]


def test_every_kind_of_change_is_applied_and_undone(cli, model):
    for name in ("old/deep/a", "was_file", "was_folder/b", "private", "café 1.txt"):
        cli.write(name, "old\r\n")
    (cli.project / "private").chmod(0o600)
    (cli.project / "was_empty").mkdir()
    before = files_of(cli.project)
    command = (
        f"{FIX}; chmod +x sum.sh; rm -r old was_file was_folder; mkdir -p was_file/in build; "
        "rmdir was_empty; mkdir -p empty/inner build/empty; "
        "echo c > was_file/in/c; printf '\\0\\1' > was_folder; ln -s sum.sh link; "
        "printf 'new\\r\\n' | tee -a private café*; echo made > build/out; git commit -am Mine"
    )
    cli.git("config", "user.name", "A")
    cli.git("config", "user.email", "a@example.com")
    outcome = cli.turn("Go", best_of=scripts(model, {A: [bash(command)], B: []}), check=CHECK)
    assert outcome.status == "done"
    now = {str(path): facts for path, facts in files_of(cli.project).items()}
    assert now["private"] == (0o100600, b"old\r\nnew\r\n") and now["sum.sh"][0] & 0o100
    assert (now["was_file/in/c"][1], now["was_folder"][1]) == (b"c\n", b"\0\1")
    assert now["café 1.txt"][1] == b"old\r\nnew\r\n"
    assert os.readlink(cli.project / "link") == "sum.sh" and "empty/inner" in now
    assert not {"old", "build", "was_empty"} & now.keys()
    assert any("build/out" in text and "commits" in text for text in cli.notices)
    cli.run("-c", "-p", "/undo")
    assert files_of(cli.project) == before


def test_an_attempt_has_the_projects_path_rules_and_trust_but_only_its_own_files(cli, model):
    shared = cli.write("~/shared/notes.txt", "shared words\n").parent
    cli.write("secret.txt", "hidden words\n")
    hook = {"type": "command", "command": "echo hooked >> hook.log"}
    cli.set_up(hooks={"PostToolUse": [{"matcher": "Bash", "hooks": [hook]}]})
    others = cli.home / ".local/state/mini-agent/attempts/*/*"
    cli.write("look.sh", f"pwd; cat {shared}/notes.txt; echo x > {shared}/notes.txt; ls {others}")
    steps = [
        bash("sh look.sh"),
        Call("Read", file_path="secret.txt"),
        task("Look"),
        "The sub-agent's answer.",
        bash(FIX),
    ]

    async def run():
        best_of = scripts(model, {A: steps, B: []})
        options = {"ask": cli.asking(Answer(True)), "check": CHECK, "add_dir": shared}
        async with cli.agent(best_of=best_of, permission_mode="auto", **options) as agent:
            await agent.add_rules("deny", ["Read(./secret.txt)"])
            return await agent.run("Mend it"), agent.history()

    outcome, history = asyncio.run(run())
    assert outcome.status == "done" and "hook.log" in outcome.changes.added
    first, read, *_ = [seen for seen in model.requests if seen.model == A][-1].results
    assert f"{cli.project}\nshared words" in first.text and "start.git" not in first.text
    assert read.is_error and "hidden words" not in read.text
    assert (shared / "notes.txt").read_text() == "shared words\n"
    assert [question.kind for question in cli.questions] == ["trust"]
    assert "FromSubagent" in [type(event).__name__ for event in history]


def test_one_attempt_does_not_take_an_added_folder_from_another(cli, model):
    notes = cli.write("~/shared/notes.txt", "shared words\n")
    cli.write("wait.sh", "touch ~/.$1; until [ -e ~/.$2 ]; do sleep 0.05; done")
    cli.write("read.sh", f"sh wait.sh second third; cat {notes}")

    def second(_):
        wait_until(lambda: list(cli.home.glob(".local/state/mini-agent/homes/*/home/.first")))
        return bash("sh read.sh")

    steps = {A: [bash("sh wait.sh first second"), bash("sh wait.sh third third")], B: [second]}
    cli.turn("Go", best_of=scripts(model, steps), check="true", add_dir=notes.parent)
    [read] = [seen for seen in model.requests if seen.model == B][-1].results
    assert "shared words" in read.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_the_project_untouched_and_no_copy(cli, model, number):
    is_waiting = threading.Event()

    def wait(_):
        is_waiting.set()
        return bash("sleep 600")

    best_of = scripts(model, {A: [bash(FIX), wait], B: [bash(FIX)]})
    with cli.start("-p", "Mend it", "--best-of", best_of, "--check", CHECK) as process:
        assert is_waiting.wait(60) and copies(cli)
        process.send_signal(number)
        errors = process.communicate()[1]
    assert "Traceback" not in errors and process.returncode in (130, -9)
    assert cli.git("status", "--porcelain") == ""


# The real command, killed just before it renames a file of the project for the nth time.
KILLER = """
import os, signal, sys
from minikit.launch import main

left = int(sys.argv.pop(1))

def count(event, arguments):
    global left
    if event == "os.rename" and ".mini-agent-undo-" in str(arguments) and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
main()
"""


@pytest.mark.parametrize("renames", [1, 2, 4])
def test_a_kill_while_the_winner_is_applied_leaves_the_project_as_it_was(cli, model, renames):
    os.link(cli.write("linked", "old\n"), cli.home / "twin")
    cli.write("spare", "")
    before = cli.git("status", "--porcelain")
    change = f"{FIX}; echo new | tee linked one two; rm spare"
    best_of = scripts(model, {A: [bash(change)], B: []})
    cli.command = [sys.executable, "-c", KILLER, str(renames)]
    cli.run("-p", "Mend it", "--best-of", best_of, "--check", CHECK, code=-signal.SIGKILL)
    wait_until(lambda: not copies(cli))
    assert cli.git("status", "--porcelain") == before
    assert (cli.project / "linked").read_text() == "old\n"


def test_copies_that_outlived_a_machine_go_at_the_next_use(cli, model):
    cli.write("~/.local/state/mini-agent/attempts/old/1/file", "left")
    model.fallback = Say("Done.")
    assert cli.turn("Go", best_of=2, check="true").status == "done"
    assert not copies(cli)


def test_without_a_check_the_user_picks(cli, model):
    async def run():
        best_of = scripts(model, {A: [bash(FIX)], B: [bash(LONG_FIX)]})
        async with cli.agent(best_of=best_of, attended=True, permission_mode="auto") as agent:
            async for event in agent.stream("Mend it"):
                if isinstance(event, Asked):
                    assert "+# the sum" in event.question.detail
                    agent.answer(event.question.id, Answer(True, "Attempt 2"))

    asyncio.run(run())
    assert "two and two" in (cli.project / "sum.sh").read_text()
    assert any(isinstance(event, Attempt) and "sum.sh" in event.detail for event in cli.events)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        (["2"], "Add --check"),
        (["1", "--check", "true"], "from 2 to 8"),
        (["99", "--check", "true"], "from 2 to 8"),
        (["2", "--check", "true", "--no-sandbox"], "needs the sandbox"),
        ([f"{A},gpt-5", "--check", "true"], "OPENAI_API_KEY"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(cli, model, flags, cure):
    cli.env["ANTHROPIC_BASE_URL"] = cli.env.pop("MINI_AGENT_BASE_URL")
    del cli.env["OPENAI_API_KEY"]
    assert cure in cli.fails("-p", "Go", "--best-of", *flags)
    assert model.requests == []
