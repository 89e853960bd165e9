"""The Task tool, which has the host run a sub-agent: a built-in one, or one from a file."""

import re
from dataclasses import replace
from functools import partial

from minikit import prompts
from minikit.tools import context
from minikit.tools.call import Call, Memory
from minikit.tools.project import definitions, instructions, skills, sources
from minikit.tools.project.definitions import Definition, Definitions
from minikit.tools.schemas import (
    AGENT_CALLBACK,
    NONEMPTY,
    STRING,
    Entry,
    agent_callback,
    one_of,
    parameters,
    reminder,
)

GENERAL = "general-purpose"
READING_TOOLS = ["Read", "Glob", "Grep", "LS"]
READING_GIT = [
    f"Bash(git {command}:*)"
    for command in ("diff", "log", "show", "status", "blame", "merge-base", "rev-parse", "ls-files")
]
WRITING_GIT = ["Bash(git *--output*)"]
# Each kind's tools, or None for all. In prompts/agents.md it has <kind> and <kind>-about.
BUILT_IN = {
    GENERAL: None,
    "Explore": READING_TOOLS,
    "Plan": READING_TOOLS + READING_GIT,
    "Review": READING_TOOLS + READING_GIT,
}
# Only aliases, so that the model cannot send the conversation to another provider.
MODELS = one_of("haiku", "sonnet", "opus")
CHANGING_TOOLS = ["Write", "Edit", "MultiEdit", "Bash", "KillShell"]
MAX_ENUM = 200  # providers refuse long ones


def entry(agents: Definitions) -> Entry:
    about = _descriptions(agents)
    kinds = one_of(*about) if len(about) <= MAX_ENUM else NONEMPTY
    schema = parameters(
        {"description": STRING, "prompt": NONEMPTY}, {"subagent_type": kinds, "model": MODELS}
    )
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
    agents: Definitions,
    call: Call,
    description: str,
    prompt: str,
    subagent_type: str = GENERAL,
    model: str = "",
) -> str:
    disallowed = ["Finish"] if call.workspace.finish else []  # only the main agent ends the run
    preloaded = []
    if agent := agents.get(subagent_type):
        # It was listed before the rules were known.
        sources.checked_path(call, agent.path, agent.boundary)
        role, tools = agent.body or prompts.prompt(f"agents/{GENERAL}"), _allowed(agent)
        disallowed += _disallowed(agent)
        model = model or agent.fields.word("model")
        preloaded = _skills_of(call, agent)
    elif subagent_type in BUILT_IN:
        role, tools = prompts.prompt(f"agents/{subagent_type}"), BUILT_IN[subagent_type]
        disallowed += WRITING_GIT if subagent_type in ("Plan", "Review") else []
    else:
        raise definitions.unknown("subagent_type", subagent_type, _descriptions(agents))

    # Prompt hooks do not run for a sub-agent, so what they would say goes in with its brief.
    # Its state is its own, so it is told of a subfolder's instructions when it gets there.
    texts = instructions.load(replace(call, memory=Memory({}))).texts
    plan_mode = [reminder("plan-mode-subagent")] if call.workspace.plan_mode else []
    optional = {"model": model, "disallowed_tools": disallowed}
    return agent_callback(
        subagent_type,
        description,
        tools=tools,
        system_content=[role, context.environment(call)],
        user_content=[*instructions.as_reminders(texts), *preloaded, *plan_mode, prompt],
        **{name: value for name, value in optional.items() if value},
    )


def _skills_of(call: Call, agent: Definition) -> list[str]:
    """The whole text of each skill that its `skills` names."""
    names = agent.fields.rules("skills")
    known = definitions.skills(call) if names else {}
    texts = []
    for name in names:
        if skill := definitions.find_skill(known, name):
            texts.append(reminder("skill", text=skills.text_for_model(call, skill)))
        else:
            shown = call.workspace.show(agent.path)
            call.workspace.warnings.append(f"There is no skill {name}, which {shown} names.")
    return texts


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
