"""A function as a tool. The run is recorded in sums.json and sums.html."""

import asyncio

from mini_agent import run_agent


def add(left: float, right: float) -> float:
    """Add two numbers."""
    return left + right


outcome = asyncio.run(run_agent("sums", "What is 1234.5 + 4321.5?", tools=[add], mcp=[]))
print(outcome.text)
