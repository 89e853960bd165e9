"""Write, test, and repair until the tests pass. Usage: repair.py TASK TEST_COMMAND"""

import asyncio
import sys

from mini_agent import Agent
from minikit.team import AgentManager, AgentWorkflow, WorkflowError, WorkflowStep


async def main(task: str, test_command: str) -> None:
    steps = [WorkflowStep("write", "coder", check=test_command, max_repairs=3)]
    async with AgentManager() as manager:
        manager.register(Agent("coder", allowed_tools=[f"Bash({test_command})"]))
        result = await AgentWorkflow(manager, steps).run(task)
    print(result.final_output)


try:
    asyncio.run(main(sys.argv[1], sys.argv[2]))
except WorkflowError as error:
    sys.exit(str(error))
