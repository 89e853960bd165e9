"""A whole front: type to prompt, to steer or to answer. An empty line stops the run."""

import asyncio
import sys

from mini_agent import Agent, Asked, Event, Finished, Outcome, TextDelta, ToolStarted


def show(event: Event) -> None:
    match event:
        case TextDelta(text):
            print(text, end="", flush=True)
        case ToolStarted(call, _, subject):
            print(f"\n[{call.name} {subject}]", flush=True)
        case Asked(question):
            print(f"{question.detail}\n{question.text} [y/n]", flush=True)
        case Finished(outcome):
            print(f"\n[{outcome.status}]", flush=True)


async def main() -> None:
    runs: list[asyncio.Task[Outcome]] = []
    agent = Agent(attended=True, on_event=show)
    while line := await asyncio.to_thread(sys.stdin.readline):
        if questions := agent.state.questions:
            agent.answer(questions[0].id, line.strip() == "y")
        elif not line.strip():
            await agent.interrupt()
        elif agent.state.is_running:
            agent.steer(line)
        else:
            runs.append(asyncio.create_task(agent.run(line)))
    await agent.close()
    await asyncio.gather(*runs)


asyncio.run(main())
