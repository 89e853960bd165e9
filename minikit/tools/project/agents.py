"""The Task tool, which has the host run a sub-agent: a built-in one, or one from a file."""

import re
from functools import partial

from minikit import prompts
from minikit.tools import context
from minikit.tools.entry import NONEMPTY, STRING, Entry, one_of, parameters
from minikit.tools.project import definitions, instructions, sources
from minikit.tools.project.definitions import Definition, Definitions
from minikit.tools.replies import AGENT_CALLBACK, agent_callback, reminder
from minikit.tools.workspace import Call

GENERAL = "general-purpose"
READING_TOOLS = ["Read", "Glob", "Grep", "LS"]
READING_GIT = [
    f"Bash(git {command}:*)"
    for command in ("diff", "log", "show", "status", "blame", "merge-base", "rev-parse", "ls-files")
]
WRITING_GIT = ["Bash(git *--output*)"]
# Each kind's tools, or None for all. In prompts/agents.md it has <kind> and <kind>-about.
BUILT_IN = {GENERAL: None, "Explore": READING_TOOLS, "Review": READING_TOOLS + READING_GIT}
CHANGING_TOOLS = ["Write", "Edit", "MultiEdit", "Bash", "KillShell"]
MAX_ENUM = 200  # providers refuse long ones


def entry(agents: Definitions) -> Entry:
    about = _descriptions(agents)
    kinds = one_of(*about) if len(about) <= MAX_ENUM else NONEMPTY
    schema = parameters({"description": STRING, "prompt": NONEMPTY}, {"subagent_type": kinds})
    run = partial(task, agents)
    return Entry(
        "Task",
        run,
        schema,
        "other",
        "description",
        read_only=True,
        callback=AGENT_CALLBACK,
        menu=definitions.menu(about),
    )


def task(
    agents: Definitions, call: Call, description: str, prompt: str, subagent_type: str = GENERAL
) -> str:
    disallowed = ["Finish"] if call.workspace.finish else []  # only the main agent ends the run
    model = ""
    if agent := agents.get(subagent_type):
        sources.checked_path(
            call, agent.path, agent.boundary
        )  # it was listed before the rules were known
        role, tools = agent.body or prompts.prompt(f"agents/{GENERAL}"), _allowed(agent)
        disallowed += _disallowed(agent)
        model = agent.fields.word("model")
    elif subagent_type in BUILT_IN:
        role, tools = prompts.prompt(f"agents/{subagent_type}"), BUILT_IN[subagent_type]
        disallowed += WRITING_GIT if subagent_type == "Review" else []
    else:
        raise definitions.unknown("subagent_type", subagent_type, _descriptions(agents))

    # Prompt hooks do not run for a sub-agent, so what they would say goes in with its brief.
    texts, _ = instructions.load(call)
    plan_mode = [reminder("plan-mode-subagent")] if call.workspace.plan_mode else []
    optional = {"model": model, "disallowed_tools": disallowed}
    return agent_callback(
        subagent_type,
        description,
        tools=tools,
        system_content=[role, context.environment(call)],
        user_content=[*instructions.as_reminders(texts), *plan_mode, prompt],
        **{name: value for name, value in optional.items() if value},
    )


def _descriptions(agents: Definitions) -> dict[str, str]:
    built_in = {name: prompts.prompt(f"agents/{name}-about") for name in BUILT_IN}
    return built_in | {name: agents[name].description for name in sorted(agents)}


def _allowed(agent: Definition) -> list[str] | None:
    # allowed-tools is the key of commands and skills, but whoever writes it here means a limit.
    for key in ("tools", "allowed-tools"):
        if agent.fields.has(key):
            names = _names(agent, key)
            return None if names == ["*"] else names
    return None


def _disallowed(agent: Definition) -> list[str]:
    only_plans = agent.fields.word("permissionMode") == "plan"
    return _names(agent, "disallowedTools") + (CHANGING_TOOLS if only_plans else [])


def _names(agent: Definition, key: str) -> list[str]:
    return [re.sub(r"^Agent(?=\(|$)", "Task", rule) for rule in agent.fields.rules(key)]
