"""A plain chat that remembers, with the reply streamed. Usage: chat.py, then a line at a time."""

import asyncio
import sys

from mini_agent import Agent, TextDelta


async def main() -> None:
    async with Agent("chat", mcp=[], system_prompt="You are a patient tutor.") as agent:
        while line := await asyncio.to_thread(sys.stdin.readline):
            async for event in agent.stream(line):
                if isinstance(event, TextDelta):
                    print(event.text, end="", flush=True)
            print()


asyncio.run(main())
