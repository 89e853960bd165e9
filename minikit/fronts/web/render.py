"""Makes the only HTML that the page takes from the server: escaped Markdown, code and diffs."""

import re
from functools import lru_cache
from html import escape

from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from minikit.common.figures import counted
from minikit.fronts.wording import verdict
from minikit.report.content import SafeMarkdown, diff_rows
from typedefs import Json, text_of

MAX_HIGHLIGHTED = 20_000  # characters; a longer block stays plain, since lexing is slow
FORMATTER = HtmlFormatter(nowrap=True, classprefix="t-")
MARKDOWN = SafeMarkdown()
MARKDOWN.options["highlight"] = lambda code, language, _: _highlighted(code, language)
FILE_HEADER = re.compile(r"(?m)^--- .*\n\+\+\+ .*\n(?=@@)")


def with_html(event: Json) -> Json:
    """The event, with `html` for a reply, a diff, a plan or a question, and any `verdict`."""
    match event["type"]:
        case "Replied":
            return event | {"html": markdown(text_of(event["message"]["content"]))}
        case "ToolFinished":
            return event | _about_result(event["call"], event["result"])
        case "UserCommand" if event["result"]:
            return event | _about_result({"name": "Bash"}, event["result"])
        case "Asked":
            question = event["question"]
            return event | {"html": rendered(question["detail"], question["detail_kind"])}
        case "FromSubagent":
            return event | {"event": with_html(event["event"])}
    return event


def _about_result(call: Json, result: Json) -> Json:
    about = {"verdict": verdict(call["name"], text_of(result["content"]), result["is_error"])}
    if result.get("diff"):
        about["html"] = folded_diff(result["diff"])
    elif call["name"] == "ExitPlanMode":
        about["html"] = markdown(str(call["input"].get("plan", "")))
    return about


def rendered(text: str, kind: str) -> str:
    """All of the text, with nothing folded, since somebody may be about to approve it."""
    if kind == "markdown":
        return markdown(text)
    if kind == "diff":
        shown, rest = diff_rows(text.removesuffix("\n"))
        return _rows(shown + rest)
    code = _highlighted(text, "bash" if kind == "command" else "")
    return f'<div class="code">{code or escape(text)}</div>'


def markdown(text: str) -> str:
    html: str = MARKDOWN.render(text)
    # The policy forbids the style attribute, with which a table's columns are aligned.
    return re.sub(r'<(t[hd]) style="text-align:(\w+)">', r'<\1 class="\2">', html)


def folded_diff(diff: str) -> str:
    """It goes under a call, whose heading already names the file."""
    if header := FILE_HEADER.match(diff):
        diff = diff[header.end() :]
    shown, rest = diff_rows(diff.removesuffix("\n"))
    if not rest:
        return _rows(shown)
    label = f"<summary>{counted(len(rest), 'more line')}</summary>"
    return f'{_rows(shown)}<details class="more">{label}{_rows(rest)}</details>'


def _rows(rows: list[tuple[str, str]]) -> str:
    return "".join(f'<div class="code {kind}">{escape(line) or " "}</div>' for kind, line in rows)


def _highlighted(code: str, language: str) -> str:
    """It is empty where the code is to stay plain."""
    lexer = _lexer(language.lower()) if language and len(code) <= MAX_HIGHLIGHTED else None
    return str(highlight(code, lexer, FORMATTER)) if lexer else ""


@lru_cache(maxsize=128)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None
