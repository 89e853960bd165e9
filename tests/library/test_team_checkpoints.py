"""Workflows as JSON, and carrying on from a checkpoint."""

import json

import pytest

from mini_agent import Answer, SetupError
from minikit.team import WorkflowError, check_definition, workflow_from_json
from scripted import Call

pytestmark = pytest.mark.anyio


class CrashError(Exception):
    pass


class Job:
    """Each attempt has new agents, and only the checkpoint and the files of the last."""

    def __init__(self, cli, definition, **options):
        self.cli, self.definition, self.options = cli, definition, options
        self.saved, self.saves = None, 0

    async def attempt(self, approve=None, crash_at=None, is_kept=True):
        async def save(checkpoint):
            self.saves += 1
            if is_kept or self.saves != crash_at:
                self.saved = json.loads(json.dumps(checkpoint))
            if self.saves == crash_at:
                raise CrashError

        def make_agent(id, options):
            return self.cli.agent(id=id, **options, **self.options)

        workflow = workflow_from_json(self.definition, make_agent, approve)
        async with workflow.manager:
            return await workflow.run("T", checkpoint=self.saved, on_checkpoint=save)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crash_at", "is_kept"), [(2, True), (3, True), (5, True), *((n, False) for n in range(2, 14))]
)
async def test_nothing_is_done_twice_wherever_the_crash_comes(cli, model, crash_at, is_kept):
    steps = [{"name": "write", "check": "test -e made", "approval": True}, {"name": "tell"}]
    agents = {"main": {"hands_off_to": ["coder"]}, "coder": {"system_prompt": "Code."}}
    job = Job(cli, {"steps": steps, "agents": agents}, allowed_tools="Bash")
    handoff, make = Call("Handoff", agent="coder", brief="B"), Call("Bash", command="echo >> made")
    model.script(handoff, "first", make, "second", "told")
    with pytest.raises(CrashError):
        await job.attempt(lambda question: Answer(True, "edited"), crash_at, is_kept)
    result = await job.attempt(lambda question: Answer(True, "edited"))
    assert (result.path, result.final_output) == (["write", "tell"], "told")
    assert (len(model.requests), cli.last.words) == (5, ["edited"])
    assert (cli.project / "made").read_text() == "\n"


async def test_approve_may_park_the_workflow_and_a_rejection_stands(cli, model):
    async def park(question):
        raise CrashError

    model.script("draft")
    job = Job(cli, [{"name": "x", "approval": True}], mcp=[])
    with pytest.raises(CrashError):
        await job.attempt(park)
    for approve in (lambda question: False, park):
        with pytest.raises(WorkflowError, match="rejected"):
            await job.attempt(approve)


@pytest.mark.slow
async def test_a_step_whose_ask_raised_carries_on_from_its_transcript(cli, model):
    def park(question):
        raise CrashError

    model.script(Call("Write", file_path="made", content=""), "Done.")
    steps = [{"name": "x", "next": None}, {"name": "never"}]
    job = Job(cli, steps, permission_mode="default", ask=park)
    with pytest.raises(WorkflowError) as caught:
        await job.attempt()
    assert isinstance(caught.value.cause, CrashError)
    job.options["ask"] = lambda question: True
    assert (await job.attempt()).path == ["x"] and (cli.project / "made").exists()
    model.script(Call("Write", file_path="mode", content=""), "Done.")
    unbroken = await Job(cli, steps, permission_mode="acceptEdits").attempt()
    resumed = (await job.attempt()).steps["x"]
    assert resumed.usage.output_tokens == unbroken.steps["x"].usage.output_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"next": "x"}, "max_steps"), ({"check": "false", "max_repairs": 1}, "check")],
)
async def test_carrying_on_resets_no_bound(cli, model, keys, reason):
    model.fallback = lambda seen: "again"
    job = Job(cli, {"steps": [{"name": "x", **keys}], "max_steps": 2}, allowed_tools="Bash")
    with pytest.raises(CrashError):
        await job.attempt(crash_at=5)
    with pytest.raises(WorkflowError) as caught:
        await job.attempt()
    assert (caught.value.cause.reason, len(model.requests)) == (reason, 2)


async def test_an_unknown_version_is_refused(cli):
    job = Job(cli, [{"name": "x"}])
    job.saved = {"version": 2}
    with pytest.raises(SetupError, match="version 2"):
        await job.attempt()


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("x", "a list of steps"),
        ([], "at least one step"),
        ([{}], "steps.0.name: Field required"),
        ([{"name": "END"}], "is taken"),
        ([{"name": "x", "routes": {"y": ""}}], r"Allowed: \['x', END\]"),
        ([{"name": "x", "prompt": "{y}"}], "names {y}"),
        ({"steps": [{"name": "x"}], "agents": {"a": {"allowed_tools": "Bash"}}}, "Allowed: model"),
        ({"steps": [{"name": "x"}], "agents": {"a": {"hands_off_to": ["b"]}}}, r"\['main'\]"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(definition, message):
    with pytest.raises(SetupError, match=message):
        check_definition(definition)
