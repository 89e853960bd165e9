"""A front desk answers, or hands the question to a specialist. Usage: handoff.py QUESTION"""

import asyncio
import sys

from mini_agent import Agent
from minikit.team import AgentManager

DESK = "Answer general questions. Hand those about this project's code to the engineer."


async def main(question: str) -> None:
    async with AgentManager() as manager:
        manager.register(Agent("desk", mcp=[], system_prompt=DESK), hands_off_to=["engineer"])
        manager.register(Agent("engineer", disallowed_tools="Edit,Write"))
        outcome = await manager.run("desk", question)
    print(outcome.text)


asyncio.run(main(sys.argv[1]))
