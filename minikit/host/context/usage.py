"""Says what fills the model's window."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from minikit.host.context.compaction import FULL, Compactor
from minikit.host.mcp.handles import Route
from minikit.models.tokens import estimate_message, estimate_tokens
from typedefs import Block, Message, Request, Serialisable


@dataclass(frozen=True)
class ContextUse(Serialisable):
    """In tokens, which are estimates."""

    total: int
    window: int
    compacts_at: int
    sources: dict[str, int]  # the largest first


def context_use(compactor: Compactor, routes: Mapping[str, Route]) -> ContextUse:
    request = compactor.request()
    sizes = Counter({"System prompt": estimate_tokens(Request(request.system, []))})
    sizes["Counted only by the provider"] = compactor.size_estimate.unseen
    for tool in request.tools:
        sizes[f"Tools of {routes[tool.name].handle.name}"] += estimate_tokens(
            Request("", [], [tool])
        )
    tool_names: dict[str, str] = {}
    for message in request.messages:
        tool_names |= {call.id: call.name for call in message.calls}
        sizes["Replies"] += estimate_message(replace(message, content=[]))
        for block in message.content:
            source = "Replies" if message.role == "assistant" else _source_of(block, tool_names)
            alone = estimate_message(Message(message.role, [block]))
            sizes[source] += alone - estimate_message(Message(message.role, []))
    sources = dict((+sizes).most_common())
    return ContextUse(sizes.total(), compactor.model.window, int(FULL * compactor.room), sources)


def _source_of(block: Block, tool_names: dict[str, str]) -> str:
    if block["type"] == "tool_result":
        return f"Results of {tool_names.get(block['tool_use_id'], 'other tools')}"
    text = block.get("text", "")
    if block["type"] != "text" or text.startswith(("<attached", "<user-command")):
        return "Attachments and !commands"
    if text.startswith("<system-reminder>"):
        title = text.removeprefix("<system-reminder>").lstrip().partition("\n")[0]
        return title if title.startswith("Instructions from") else "Reminders"
    return "Prompts and summaries"
