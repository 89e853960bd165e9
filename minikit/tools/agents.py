"""The Task tool, which has the host run a sub-agent."""

from minikit import prompts
from minikit.tools import instructions, system
from minikit.tools.callbacks import agent_callback
from minikit.tools.reminders import reminder
from minikit.tools.schema import NONEMPTY, STRING, one_of, parameters
from minikit.tools.workspace import Call

# Each kind's tools, or None for all. Its prompt is prompts/agents/<kind>.md.
AGENTS = {"general-purpose": None, "Explore": ["Read", "Glob", "Grep", "LS"]}

TASK = parameters({"description": STRING, "prompt": NONEMPTY}, {"subagent_type": one_of(*AGENTS)})


def task(call: Call, description: str, prompt: str, subagent_type: str = "general-purpose") -> str:
    # Prompt hooks do not run for a sub-agent, so what they would say goes in with its brief.
    texts, _ = instructions.load(call.workspace)
    plan_mode = [reminder("plan-mode-subagent")] if call.workspace.plan_mode else []
    return agent_callback(
        subagent_type,
        description,
        tools=AGENTS[subagent_type],
        system_content=[prompts.prompt(f"agents/{subagent_type}"), system.environment(call)],
        user_content=[*instructions.as_reminders(texts), *plan_mode, prompt],
    )
