"""The two kinds of job. Each does whatever earlier attempts have left, and nothing twice."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from mini_agent import Agent, Outcome
from minikit.jobs.folder import JobFolder
from minikit.jobs.lease import Lease
from minikit.jobs.questions import Questions
from minikit.jobs.store import Job
from minikit.team import WorkflowError, workflow_from_json
from minikit.team.turns import Turn, carry_on
from typedefs import Json

MakeAgent = Callable[[str, Json], Agent]


async def run_prompt(job: Job, folder: JobFolder, make_agent: MakeAgent) -> Outcome:
    transcript = folder.transcripts / f"{job.id}.jsonl"
    await asyncio.to_thread(transcript.touch, 0o600)
    async with await asyncio.to_thread(make_agent, "main", {"resume": transcript}) as agent:
        return await carry_on(agent, Turn(agent.id, job.request["prompt"], transcript), ())


async def run_workflow(
    lease: Lease, make_agent: MakeAgent, questions: Questions, save: Callable[[], Awaitable[None]]
) -> Outcome:
    """`save` stores the lease's progress, and returns only if the work may go on."""
    request = lease.job.request

    async def on_checkpoint(checkpoint: Json) -> None:
        questions.forget_used()
        lease.progress["checkpoint"] = checkpoint
        await save()

    workflow = await asyncio.to_thread(
        workflow_from_json, request["workflow"], make_agent, questions.stored_answer
    )
    saved = lease.progress.get("checkpoint")
    async with workflow.manager:
        try:
            result = await workflow.run(
                request["input"], checkpoint=saved, on_checkpoint=on_checkpoint
            )
        except WorkflowError as error:
            if isinstance(error.cause, Exception):
                raise error.cause from None  # such as a question that parks the job
            return replace(error.cause, text=str(error))
    return result.steps[result.path[-1]]
