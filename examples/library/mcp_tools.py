"""Tools from an MCP server in another process: here our own, started as any other would be."""

import asyncio

from mini_agent import Agent, Finished, ToolStarted


async def main() -> None:
    async with Agent("lister", mcp=["mini-agent-tools"]) as agent:
        async for event in agent.stream("Which files are here?"):
            if isinstance(event, ToolStarted):
                print(f"{event.call.name} {event.call.input}")
            elif isinstance(event, Finished):
                print(event.outcome.text)


asyncio.run(main())
