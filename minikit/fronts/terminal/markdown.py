"""Turns Markdown into coloured lines, block by block as it streams in. Slow to import."""

import io
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import box, markdown
from rich.color import ColorSystem
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.theme import Theme

from minikit.fronts.wording import clean, cut

PROSE_WIDTH = 120  # longer lines are hard to read; code and tables may take the whole window
# Only the terminal's own colours, and no backgrounds, so that it suits light and dark alike.
STYLES = {
    **{f"markdown.h{level}": "bold" for level in range(2, 7)},
    "markdown.code": "cyan",
    "markdown.code_block": "none",
    "markdown.block_quote": "italic",
    "markdown.link": "none",
    "markdown.table.border": "dim",
    "markdown.table.header": "bold",
}


class Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar = {}  # none is centred


class Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = self.text.plain.removesuffix("\n")
        yield Syntax(code, self.lexer_name, theme="ansi_dark", word_wrap=True, padding=(0, 0, 0, 2))


class WholeTable(markdown.TableElement):
    """rich would cut short a cell that does not fit."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.box, table.show_edge = box.SIMPLE_HEAD, False
            for column in table.columns:
                column.overflow = "fold"
            yield table


class Item(markdown.ListItem):
    """rich leaves out the dot after a number."""

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        segments = list(super().render_number(console, options, number, last_number))
        yield Segment(f"{number}. ".rjust(len(str(last_number)) + 2))
        yield from segments[1:] or [Segment.line()]


class Document(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "heading_open": Heading,
        "fence": Code,
        "code_block": Code,
        "list_item_open": Item,
        "table_open": WholeTable,
    }


class MarkdownStream:
    """Only the last block can still change, so all before it are given out for good."""

    def __init__(self) -> None:
        # Without HTML and link definitions, which would hide text such as List<T>.
        self._parser = MarkdownIt("commonmark", {"html": False}).disable("reference")
        self._parser.enable(["table", "strikethrough"])
        self._console = Console(file=io.StringIO(), theme=Theme(STYLES), force_terminal=False)
        self._text = ""  # what has not been given out
        self._lead: list[str] = []  # a blank line, if one is due before the next block
        self._preview: tuple[object, list[str]] = (None, [])  # with what it was made from

    def add(self, text: str) -> None:
        self._text += text

    def advance(self, width: int, height: int) -> tuple[list[str], list[str]]:
        """The lines that are now final, and at most `height` that show the rest."""
        final = []
        if self._preview[0] != (self._text, width, height):
            final = self._take_whole_blocks(width) + self._take_top_of_tall_block(width, height)
            self._preview = (self._text, width, height), self._rest(width, height)[-height:]
        return final, self._preview[1]

    def finish(self, width: int) -> list[str]:
        self._text += "\n"
        return self._take_whole_blocks(width) + self._render(self._text, width)

    def _outline(self) -> tuple[list[str], list[Token]]:
        """The lines, and the blocks in those that are whole: half a line can mislead."""
        self._text = self._text.replace("\r\n", "\n")
        lines = self._text.split("\n")
        whole = clean("".join(f"{line}\n" for line in lines[:-1]))
        tokens: list[Token] = []
        self._parser.block.parse(whole, self._parser, {}, tokens)
        return lines, [token for token in tokens if token.map]

    def _take_whole_blocks(self, width: int) -> list[str]:
        lines, tokens = self._outline()
        final, start = [], 0
        for end in _starts(tokens, level=0)[1:]:
            final += self._render("\n".join(lines[start:end]), width)
            self._lead, start = [""], end
        self._text = "\n".join(lines[start:])
        return final

    def _take_top_of_tall_block(self, width: int, height: int) -> list[str]:
        """Code and lists can be cut in two. A table cannot: its last row may widen a column."""
        if self._text.count("\n") < height:
            return []
        lines, tokens = self._outline()
        if not tokens:
            return []
        block, opening = tokens[0], []
        start, end = block.map or (0, 0)
        if block.type == "fence" and end - start > 3:
            opening, at = [lines[start]], _break_in_code(lines, start + 2, end - 2)
        elif block.type.endswith("list_open") and len(items := _starts(tokens, level=1)) > 1:
            at = items[-1]
        else:
            return []
        final = self._render("\n".join(lines[:at]) + "\n", width)
        self._text, self._lead = "\n".join(opening + lines[at:]), []
        return final

    def _rest(self, width: int, height: int) -> list[str]:
        """Its cost is bounded by the window's size, however long the block has grown."""
        lines = self._text.split("\n")
        if len(lines) <= 2 * height:
            return self._render(self._text[-2 * width * height :], width)
        if lines[0].startswith("|"):
            return self._render("\n".join(lines[:2] + lines[-height:]), width)
        return [cut(line, width) for line in lines[-height:]]

    def _render(self, source: str, width: int) -> list[str]:
        document = Document("", hyperlinks=False)
        document.parsed = self._parser.parse(clean(source))
        for token in document.parsed:
            for child in token.children or []:
                if child.type == "softbreak":  # a model that breaks a line means it
                    child.type = "hardbreak"
        if not any(token.type in ("fence", "table_open") for token in document.parsed):
            width = min(width, PROSE_WIDTH)
        options = self._console.options.update(width=max(width, 8))
        lines = list(map(_painted, self._console.render_lines(document, options, pad=False)))
        if document.parsed and document.parsed[0].type != "fence":
            lines = "\n".join(lines).strip("\n").split("\n")
        return self._lead + lines if lines else []


def _starts(tokens: list[Token], level: int) -> list[int]:
    return [token.map[0] for token in tokens if token.map and token.level == level]


def _break_in_code(lines: list[str], first: int, last: int) -> int:
    """Colouring starts afresh there, so the start of a definition is best."""
    for at in range(last, first, -1):
        if not lines[at - 1].strip() and lines[at][:1].strip():
            return at
    return last


def _painted(segments: list[Segment]) -> str:
    """Without the spaces that rich pads a line with, which would spoil copying and resizing."""
    parts: list[str] = []
    for segment in reversed(segments):
        text = clean(segment.text)  # again, since an entity such as &#13; has become a character
        if text := text if parts else text.rstrip():
            style = segment.style and segment.style.update_link(None)
            parts.append(style.render(text, color_system=ColorSystem.STANDARD) if style else text)
    return "".join(reversed(parts))
