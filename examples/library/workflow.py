"""Planner, executor, reviewer. Usage: workflow.py TASK"""

import asyncio
import sys

from mini_agent import Agent
from minikit.team import AgentManager, AgentWorkflow, WorkflowStep

STEPS = [
    WorkflowStep("plan", "planner", "Plan this: {input}"),
    WorkflowStep("work", "executor", "Carry out this plan:\n{plan}"),
    WorkflowStep("review", "reviewer", "Asked: {original_task}\nReported: {work}\nCheck the work."),
]


async def main(task: str) -> None:
    async with AgentManager() as manager:
        manager.register(Agent("planner", permission_mode="plan"))
        manager.register(Agent("executor", require_finish=True, max_turns=50))
        manager.register(Agent("reviewer", disallowed_tools="Edit,Write"))
        result = await AgentWorkflow(manager, STEPS).run(task)
    print(result.steps["work"].changes)
    print(result.final_output)


asyncio.run(main(sys.argv[1]))
