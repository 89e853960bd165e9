"""Makes long texts and tool results shorter."""

from minikit.common.text import clip
from minikit.prompts import prompt
from typedefs import Block, Message, text_block, text_of

MAX_RESULT_CHARACTERS = 200_000
SHORT_RESULT_CHARACTERS = 200  # not worth dropping
SHORT_ERROR_CHARACTERS = 1500  # nor safe to: a refusal holds the user's words
IRREPLACEABLE = ("Task", "Agent", "Skill", "ExitPlanMode")  # results that are not just output


def capped_content(content: list[Block], limit: int = MAX_RESULT_CHARACTERS) -> list[Block]:
    text = text_of(content)
    if len(text) <= limit:
        return content
    others = [block for block in content if block["type"] != "text"]
    return [text_block(clip(text, limit)), *others]


def without_old_output(messages: list[Message], keep: int) -> list[Message]:
    """The history with a note in place of each long result, except in the last `keep` messages."""
    note = [text_block(prompt("compaction/output_dropped"))]

    uses = (b for message in messages for b in message.content if b["type"] == "tool_use")
    spared = {use["id"] for use in uses if use["name"] in IRREPLACEABLE}

    def is_long(block: Block) -> bool:
        if block["type"] != "tool_result" or block["tool_use_id"] in spared:
            return False
        short = SHORT_ERROR_CHARACTERS if block.get("is_error") else SHORT_RESULT_CHARACTERS
        return len(str(block["content"])) > short

    def lighter(message: Message) -> Message:
        if not any(map(is_long, message.content)):
            return message
        return Message(
            "user", [b | {"content": note} if is_long(b) else b for b in message.content]
        )

    old = messages[: max(len(messages) - keep, 0)]
    return list(map(lighter, old)) + messages[len(old) :]
