"""Two agents look at the current folder side by side."""

import asyncio

from mini_agent import Agent
from minikit.team import AgentManager

TASKS = {
    "docs": "Name the one thing that this project's docs most lack.",
    "tests": "Name the one thing that this project's tests most lack.",
}


async def main() -> None:
    async with AgentManager() as manager:
        for name in TASKS:
            manager.register(Agent(name, disallowed_tools="Edit,Write,Bash", max_turns=20))
        for name, outcome in (await manager.run_many(TASKS)).items():
            print(f"{name} ({outcome.status}): {outcome.text}")


asyncio.run(main())
