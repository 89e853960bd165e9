"""Tells the model that its commands are confined: once, and again when that changes.

It is a note beside a prompt, since a change to the system prompt would spoil the provider's cache.
"""

from minikit.prompts import prompt
from minikit.workspace.permissions.permissions import Permissions
from typedefs import Block, Message, text_block

STATES = (
    "unconfined",
    "confined_attended",
    "confined_unattended",
    "confined_trial",
    "confined_always",
)


def sandbox_note(permissions: Permissions, messages: list[Message]) -> list[Block]:
    """Empty if the conversation's latest such note is still true."""
    notes = {state: _note(state) for state in STATES}
    texts = (
        block.get("text")
        for message in reversed(messages)
        if message.role == "user"
        for block in reversed(message.content)
    )
    told = next((text for text in texts if text in notes.values()), notes["unconfined"])
    note = notes[_state(permissions)]
    return [] if note == told else [text_block(note)]


def _state(permissions: Permissions) -> str:
    if permissions.lacks_sandbox or not permissions.uses_sandbox:
        return "unconfined"
    if permissions.plan_mode and permissions.mode_after_plan != "manual":
        return "confined_trial"
    if permissions.settings.confine:
        return "confined_always"
    return "confined_attended" if permissions.is_attended else "confined_unattended"


def _note(state: str) -> str:
    text = prompt(f"permissions/{state}", sandbox=prompt("permissions/confined"))
    return f"<system-reminder>\n{text}\n</system-reminder>"
