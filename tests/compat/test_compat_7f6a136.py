"""What release 7f6a136 stored opens whole. scenes_7f6a136.py shows how each fixture was made."""

import json
import os
import shutil
import stat
import subprocess

import pytest
from compat_http import events_of, guarded_server, serving, settled
from compat_support import (
    BYPASS,
    COMMITTED,
    MANUAL,
    assert_holds,
    files_of,
    json_lines,
    lay_out,
    make_repository,
)

from mini_agent import Agent
from minikit.team import workflow_from_json
from scripted import Call

pytestmark = pytest.mark.slow

RELEASE = "7f6a136"
# The project of the undo fixtures before any turn, as `picture` gives it.
START = {
    ".gitignore": (0o644, ".env\nbuild/\n"),
    ".env": (0o600, "NAME=old\n"),
    "appended.txt": (0o644, "start\n"),
    "build": "folder",
    "build/data.txt": (0o644, "built\n"),
    "deleted.sh": (0o755, "echo hello\n"),
    "edited.txt": (0o644, "one\n"),
    "link": ("link", "edited.txt"),
}


def picture(cli):
    def entry(path):
        if path.is_symlink():
            return "link", os.readlink(path)
        return "folder" if path.is_dir() else (stat.S_IMODE(path.stat().st_mode), path.read_text())

    paths = (path for path in cli.project.rglob("*") if ".git" not in path.parts)
    return {str(path.relative_to(cli.project)): entry(path) for path in paths}


def without(entries, *names):
    return {name: entry for name, entry in entries.items() if name not in names}


def sent(cli):
    return json.dumps(cli.last.body, ensure_ascii=False)


def lay_out_in_git(cli, fixture):
    make_repository(cli)
    for name in COMMITTED:
        (cli.project / name).unlink()
    lay_out(cli, fixture, RELEASE)


def type_in(cli, lines):
    return cli.run("-c", "--interactive", *BYPASS, stdin=lines).stdout


def test_undo_takes_back_two_turns_with_ignored_files_links_and_modes(cli, model):
    lay_out_in_git(cli, "undo")
    shown = type_in(cli, "/diff\n/undo\n")
    assert "+two" in shown and "+more" in shown and "+rewritten" in shown
    assert picture(cli) == START | {
        "appended.txt": (0o755, "start\nmore\n"),
        "edited.txt": (0o644, "two\n"),
        "new": "folder",
        "new/added.txt": (0o644, "added\n"),
    }

    model.script("ok")
    type_in(cli, "/undo\nAfresh\n")
    assert picture(cli) == START
    assert "The first turn" not in sent(cli) and "The second turn" not in sent(cli)


def test_undo_leaves_the_only_copy_of_what_a_turn_destroyed(cli):
    lay_out_in_git(cli, "undo_lost")
    type_in(cli, "/undo\n")
    saved = {"saved.txt": (0o644, "built\n")}
    assert picture(cli) == without(START, "build", "build/data.txt") | saved


def test_undo_takes_back_a_turn_that_was_killed(cli):
    lay_out_in_git(cli, "undo_killed")
    [record] = cli.home.rglob("*.open")
    record.touch()  # its time is the run's last sign of life
    type_in(cli, "/undo\n")
    assert picture(cli) == START


def test_an_undo_that_was_killed_is_rolled_back_and_can_be_repeated(cli, model):
    lay_out_in_git(cli, "undo_halfway")
    [transcript], [journal] = cli.transcripts, cli.home.rglob("journals/*")
    journal.write_text(journal.read_text().replace("@SIZE@", str(transcript.stat().st_size)))

    model.script("ok")
    cli.run("-c", "-p", "Go on", *BYPASS)
    assert "The only turn" in sent(cli)
    assert picture(cli) == without(START, "deleted.sh") | {
        "added.txt": (0o644, "added\n"),
        "appended.txt": (0o644, "start\nmore\n"),
        "edited.txt": (0o644, "two\n"),
    }

    type_in(cli, "/undo\n/undo\n")
    assert picture(cli) == START


def test_a_queued_job_and_a_waiting_job_run_to_their_ends(cli, model):
    lay_out_in_git(cli, "jobs")
    before = files_of(cli.project)
    model.script(
        Call("Write", file_path="queued.txt", content="queued\n"), "Dequeued.", "Approved."
    )
    with serving(cli, *MANUAL, "--allowedTools", "Edit,Write") as api:
        ids = {job["title"]: job["id"] for job in api.get("jobs").json()["jobs"]}
        queued, waiting = (f"jobs/{ids[f'The {kind} job']}" for kind in ("queued", "waiting"))
        assert_holds(settled(api, queued), {"status": "done", "outcome": {"text": "Dequeued."}})
        assert "The queued job" in sent(cli)
        body = {"prompt": "The queued job", "max_turns": 5}
        again = api.post("jobs", json=body, headers={"Idempotency-Key": "the-key"})
        assert again.json()["id"] == ids["The queued job"]

        job = settled(api, waiting)
        assert job["status"] == "waiting"
        # An answer holds for the very same question, so a version that rewords it may ask again.
        for _ in range(2):
            if job["status"] == "waiting":
                [question] = job["questions"]
                assert question["call"]["input"] == {"command": "touch approved.txt"}
                answer = {"question_id": question["id"], "approved": True}
                api.post(f"{waiting}/answers", json=answer)
                job = settled(api, waiting)
        assert_holds(job, {"status": "done", "outcome": {"text": "Approved."}})
        assert "The waiting job" in sent(cli) and len(model.requests) == 3
        events = events_of(api, waiting)
        assert list(events) == list(range(1, len(events) + 1))
        calls = [each["call"]["name"] for each in events.values() if each["type"] == "ToolFinished"]
        assert calls == ["Read", "Edit", "Bash"]
        patches = [api.get(f"{route}/patch").content for route in (queued, waiting)]

    assert files_of(cli.project) == before
    for patch in patches:
        subprocess.run(["git", "apply"], input=patch, cwd=cli.project, env=cli.env, check=True)
    changed = {"queued.txt": "queued\n", "edited.txt": "two\n", "approved.txt": ""}
    assert files_of(cli.project) == before | changed


@pytest.mark.anyio
async def test_a_workflow_carries_on_from_its_checkpoint(cli, model):
    lay_out(cli, "workflow", RELEASE)
    files, questions = files_of(cli.project), []

    def make_agent(id, keywords):
        here = {"cwd": cli.project, "environ": cli.env, "permission_mode": "bypassPermissions"}
        return Agent(id, **here, **keywords)

    def approve(question):
        questions.append(question)
        return True

    model.script("Told.")
    workflow = workflow_from_json(json.loads(files["workflow.json"]), make_agent, approve)
    async with workflow.manager:
        result = await workflow.run("The flock", checkpoint=json.loads(files["checkpoint.json"]))
    assert (result.path, result.final_output) == (["count", "shear", "tell"], "Told.")
    assert "The flock | Counted. | Shorn." in cli.last.texts
    assert len(model.requests) == len(questions) == 1
    assert files_of(cli.project) == files  # the check has not run again


def test_the_service_keeps_a_conversations_events_ids_and_choices(cli, model):
    lay_out(cli, "service", RELEASE)
    [log] = cli.home.rglob("*.events")
    stored = dict(enumerate(json_lines(log.read_text()), 1))
    route = f"conversations/{log.stem}"
    model.script("The next answer.")
    with serving(cli, *BYPASS) as api:
        assert_holds(api.get("conversations").json(), {"conversations": [{"id": log.stem}]})
        choices = {"model": "claude-haiku-4-5", "permission_mode": "manual"}
        assert_holds(api.get(route).json(), choices)
        api.post(f"{route}/messages", json={"text": "The next prompt"})
        old = events_of(api, route)
        new = events_of(api, route, after=len(old))

    events = old | new
    assert list(events) == list(range(1, len(events) + 1))
    assert_holds(events, stored)
    prompts = [event["text"] for event in events.values() if event["type"] == "Prompted"]
    assert prompts == ["The café's prompt", "The next prompt"]
    assert events[len(events)]["outcome"]["text"] == "The next answer."
    assert "The café's prompt" in sent(cli) and cli.last.body["model"] == choices["model"]


def test_memories_are_recalled_and_can_be_forgotten(cli, model):
    lay_out(cli, "memories", RELEASE)
    [flock] = cli.home.rglob("flock.md")
    model.script(Call("Read", file_path=str(flock)), Call("Forget", name="hours"), "ok", "ok")
    cli.run("-p", "go", "--with", "memory", *BYPASS)
    opening = json.dumps(model.requests[0].body, ensure_ascii=False)
    assert "The flock has 12 sheep." in opening and "The café shuts on Sundays." in opening
    assert "One of them is black." in cli.results[0]

    cli.run("-p", "go", "--with", "memory", *BYPASS)
    assert "The flock has 12 sheep." in sent(cli) and "Sundays" not in sent(cli)


@pytest.mark.parametrize("has_expired", [False, True])
def test_a_sign_in_still_holds_and_can_be_refreshed(cli, model, has_expired):
    model.script(Call("mcp__flock__count"), "ok")
    with guarded_server(grants=1, has_expired=has_expired) as server:
        lay_out(cli, "tokens", RELEASE, server.placeholders)
        cli.run("-p", "go", *BYPASS)
    assert "12 sheep" in cli.results[0]
    assert server.grants == (2 if has_expired else 1)


@pytest.mark.parametrize("has_record", [True, False])
def test_a_trusted_hook_still_runs_its_script(cli, model, has_record):
    lay_out(cli, "trust", RELEASE)
    if not has_record:
        shutil.rmtree(cli.home / ".local/state/mini-agent/trust")
    model.script("ok")
    cli.run("-p", "go", *MANUAL)
    marks = files_of(cli.project).get("hook-ran.txt")
    assert marks == ("started\nprompted\n" if has_record else None)
