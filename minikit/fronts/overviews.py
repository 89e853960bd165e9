"""The commands that only tell: /cost, /context, /mcp and /permissions."""

from collections import Counter
from dataclasses import replace

from minikit.common.figures import count, counted, dollars, whole_seconds
from minikit.fronts.display import Display
from minikit.fronts.wording import first_line
from minikit.host.context.compaction import FULL, Compactor
from minikit.host.session import Session
from minikit.models.tokens import estimate_message, estimate_tokens
from typedefs import Block, Message, Request

BAR_WIDTH = 20
MAX_TOOLS_NAMED = 20


def cost(session: Session, display: Display) -> None:
    ledger = session.ledger
    if not ledger.by_model:
        display.say("No model has been called since this program started.")
        return
    rows = []
    for name, spent in ledger.by_model.items():
        usage = spent.usage
        price = "price unknown" if spent.cost_usd is None else dollars(spent.cost_usd)
        cache = f"{usage.cache_read_input_tokens:,} cached"
        rows.append(
            (name, f"{price}: {usage.total_input:,} in ({cache}), {usage.output_tokens:,} out")
        )
    display.rows(rows)
    costs = [spent.cost_usd for spent in ledger.by_model.values()]
    total = ("At least " if None in costs else "") + dollars(sum(filter(None, costs)))
    waited = f"{whole_seconds(ledger.seconds)} of waiting for models"
    display.say(f"{total} and {waited} since this program started.")


async def context(session: Session, compactor: Compactor, display: Display) -> None:
    system = await session.servers.system_prompt(session.transcript.state)
    request = replace(compactor.request(), system=system)
    sizes = _sizes_by_source(request, session)
    sizes["Counted only by the provider"] = session.size_estimate.unseen
    total, window = sizes.total(), session.model.window
    rows = []
    for source, size in (+sizes).most_common():
        bar = "▇" * round(min(BAR_WIDTH, display.width // 5) * size / total)
        rows.append((source, f"{count(size):>6} {bar}"))
    display.rows(rows)
    display.say(
        f"About {total:,} of {window:,} tokens ({total / window:.0%}). "
        f"Compaction begins near {int(FULL * compactor.room):,}."
    )


def _sizes_by_source(request: Request, session: Session) -> Counter[str]:
    sizes = Counter({"System prompt": estimate_tokens(Request(request.system, []))})
    for tool in request.tools:
        server = session.servers.routes[tool.name].handle.name
        sizes[f"Tools of {server}"] += estimate_tokens(Request("", [], [tool]))
    tool_names: dict[str, str] = {}
    for message in request.messages:
        tool_names |= {call.id: call.name for call in message.calls}
        sizes["Replies"] += estimate_message(replace(message, content=[]))
        for block in message.content:
            source = "Replies" if message.role == "assistant" else _source_of(block, tool_names)
            alone = estimate_message(Message(message.role, [block]))
            sizes[source] += alone - estimate_message(Message(message.role, []))
    return sizes


def _source_of(block: Block, tool_names: dict[str, str]) -> str:
    if block["type"] == "tool_result":
        return f"Results of {tool_names.get(block['tool_use_id'], 'other tools')}"
    text = block.get("text", "")
    if block["type"] != "text" or text.startswith(("<attached", "<user-command")):
        return "Attachments and !commands"
    if text.startswith("<system-reminder>"):
        title = first_line(text.removeprefix("<system-reminder>"))
        return title if title.startswith("Instructions from") else "Reminders"
    return "Prompts and summaries"


def servers(session: Session, display: Display) -> None:
    rows = []
    for handle in session.servers.named:
        names = [name for name, route in session.servers.routes.items() if route.handle is handle]
        more = ["…"] if len(names) > MAX_TOOLS_NAMED else []
        tools = f"{counted(len(names), 'tool')}: {', '.join(names[:MAX_TOOLS_NAMED] + more)}"
        state = f"failed: {handle.failure}" if handle.failure else f"connected, {tools}"
        rows.append((handle.name, state.removesuffix(": ")))
    display.rows(rows)
    if session.servers.failed:
        display.say("/mcp reconnect tries again.", "dim")


async def permissions(session: Session, display: Display) -> None:
    project = session.permissions
    backend = await session.shell.sandbox()
    sandbox = f"on ({backend})" if session.settings.sandbox else f"off; --sandbox uses {backend}"
    rules = {"Deny": project.deny, "Ask": project.ask, "Allow": project.allow}
    display.rows(
        [
            ("Mode", session.permissions.mode),
            *((kind, ", ".join(rule.text for rule in rules[kind]) or "no rules") for kind in rules),
            ("Folders", ", ".join(map(str, project.folders))),
            ("Sandbox", sandbox if backend else "none works here"),
        ]
    )
