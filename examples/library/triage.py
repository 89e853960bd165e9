"""The model chooses which step handles a report. Usage: triage.py REPORT"""

import asyncio
import sys

from mini_agent import Agent
from minikit.team import END, AgentManager, AgentWorkflow, WorkflowStep

ROUTES = {"fix": "The code is wrong", "explain": "It is a question, or a misunderstanding"}
STEPS = [
    WorkflowStep("triage", "reader", "Say what lies behind this report: {input}", routes=ROUTES),
    WorkflowStep("fix", "coder", "Fix this: {original_task}\nFindings: {triage}", next=END),
    WorkflowStep("explain", "reader", "Answer this: {original_task}\nFindings: {triage}"),
]


async def main(report: str) -> None:
    async with AgentManager() as manager:
        manager.register(Agent("reader", disallowed_tools="Edit,Write"))
        manager.register(Agent("coder"))
        result = await AgentWorkflow(manager, STEPS).run(report)
    print(" -> ".join(result.path))
    print(result.final_output)


asyncio.run(main(sys.argv[1]))
