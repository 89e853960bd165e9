"""A skill: the model sees its description, and loads the rest when a task calls for it."""

import asyncio
from pathlib import Path

from mini_agent import Agent


async def main() -> None:
    async with Agent("poet", cwd=Path(__file__).with_name("skill_project")) as agent:
        print((await agent.run("Write a haiku about a failing test.")).text)


asyncio.run(main())
