"""The tools that change files: Write, Edit and MultiEdit."""

import ast
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from minikit.common.encoding import Encoding, line_separator, with_lf
from minikit.common.text import valid_unicode
from minikit.tools.call import Call, ToolError
from minikit.tools.files import disk, notebooks, seen
from minikit.tools.files.matching import ENDINGS_KEPT, substitute
from minikit.tools.files.read import decode_as, not_found
from minikit.tools.schemas import BOOLEAN, NONEMPTY, STRING, parameters
from typedefs import Json, ToolResult, text_block

MAX_SHOWN_LINES = 40
MAX_SHOWN_CHARS = 300  # of each line

_STRINGS = {"old_string": STRING, "new_string": STRING}
_EDITS = {"type": "array", "minItems": 1, "items": parameters(_STRINGS, {"replace_all": BOOLEAN})}

WRITE = parameters({"file_path": NONEMPTY, "content": STRING}, {"encoding": STRING})
EDIT = parameters({"file_path": NONEMPTY, **_STRINGS}, {"replace_all": BOOLEAN, "encoding": STRING})
MULTI_EDIT = parameters({"file_path": NONEMPTY, "edits": _EDITS}, {"encoding": STRING})
MAX_CHARS = 1_000_000
MAX_YAML_CHARS = 200_000  # its parser is far slower than the others
MAX_FAULT_CHARS = 300


@dataclass(frozen=True)
class Change:
    """An edit that has passed its checks and is not yet made."""

    path: Path
    old: bytes | None  # None for a new file
    new: bytes
    codec: str  # the encoding that the model named, if any
    diff: str
    report: str  # for the model
    is_known: bool = True  # False if the model has not read the file, so may not Write over it


@dataclass(frozen=True)
class EditTool:
    """A call and its preview share `plan`, so the diff that a user approves is the edit made."""

    plan: Callable[..., Change]

    def __call__(self, call: Call, **arguments: object) -> ToolResult:
        with call.workspace.edit_lock:
            change = self.plan(call, **arguments)
            call.checkpoint()
            if change.old is None:
                disk.create(change.path, change.new)
            elif change.new != change.old:
                disk.replace(change.path, change.old, change.new)
            if change.is_known:
                seen.remember(call, change.path, change.new, change.codec)
        return ToolResult([text_block(change.report)], diff=change.diff)

    def preview(self, call: Call, **arguments: object) -> str:
        return self.plan(call, **arguments).diff


@EditTool
def write(call: Call, file_path: str, content: str, encoding: str = "") -> Change:
    if file_path.endswith("/"):
        raise ToolError(f"{file_path} names a folder. Give the path of a file.")
    path = call.workspace.resolve(file_path)
    shown = call.workspace.show(path)
    old = _current(call, path)
    codec = encoding or ("" if old is None else seen.chosen_codec(call, path))
    text, taken = decode_as(old or b"", codec) or ("", Encoding())
    if "\ufffd" in content and valid_unicode(text) != text:
        raise ToolError(
            "The file has bytes that are not valid text, which Read shows as \ufffd. "
            "Writing that back would destroy them. Use Edit on the text around them."
        )
    _require_encodable(content, taken)
    if taken.mark:
        content = content.removeprefix("\ufeff")
    if old and content != text and with_lf(content) == with_lf(text):
        return Change(path, old, old, codec, "", f"{shown} is unchanged. {ENDINGS_KEPT}")
    if "\r" not in content:
        content = content.replace("\n", _usual_ending(text))
    _require_no_guess(text, content, taken)
    new = _encoded(call, path, old, content, taken)
    report = f"{'Created' if old is None else 'Overwrote'} {shown}."
    if old is not None:
        report += _syntax_warning(path, text, content)
    return Change(path, old, new, codec, _diff(text, content), report)


@EditTool
def edit(
    call: Call,
    file_path: str,
    old_string: str,
    new_string: str,
    replace_all: bool = False,
    encoding: str = "",
) -> Change:
    change = {"old_string": old_string, "new_string": new_string, "replace_all": replace_all}
    return multi_edit.plan(call, file_path, [change], encoding)


@EditTool
def multi_edit(call: Call, file_path: str, edits: list[Json], encoding: str = "") -> Change:
    path = call.workspace.resolve(file_path)
    shown = call.workspace.show(path)
    # Text that occurs once names its place, so the file need not have been read.
    old = _current(call, path, may_be_unread=not any(each.get("replace_all") for each in edits))
    is_known = old is None or seen.was_read(call, path)
    codec = encoding or ("" if old is None else seen.chosen_codec(call, path))
    if old is None and edits[0]["old_string"]:
        raise ToolError(f"{not_found(call, path)} To make a new file, use Write.")
    decoded = decode_as(old or b"", codec)
    if decoded is None:
        raise ToolError(f"{shown} is a binary file, so it cannot be edited as text.")
    text, taken = decoded
    edited, places = text, []
    for number, change in enumerate(edits, 1):
        try:
            edited, place = _apply(call, path, edited, taken, **change)
        except ToolError as error:
            if len(edits) == 1:
                raise
            failed = f"Edit {number} of {len(edits)} failed, so none was made."
            raise ToolError(f"{failed} {error}") from error
        places.append(place)
    _require_no_guess(text, edited, taken)
    new = _encoded(call, path, old, edited, taken)
    report = f"Created {shown}." if old is None else f"Edited {shown} {', '.join(places)}."
    diff = _diff(text, edited)
    if old is not None:
        report += _syntax_warning(path, text, edited)
    if not is_known:
        report += f"\nYou had not read it. The change, with the lines around it:\n{_excerpt(diff)}"
    return Change(path, old, new, codec, diff, report, is_known)


def _excerpt(diff: str) -> str:
    lines = diff.split("\n")
    more = ["[The rest is left out.]"] if len(lines) > MAX_SHOWN_LINES else []
    return "\n".join([line[:MAX_SHOWN_CHARS] for line in lines[:MAX_SHOWN_LINES]] + more)


def _apply(
    call: Call,
    path: Path,
    text: str,
    encoding: Encoding,
    old_string: str,
    new_string: str,
    replace_all: bool = False,
) -> tuple[str, str]:
    _require_encodable(new_string, encoding)
    if old_string and path.suffix == ".ipynb":
        in_cells = notebooks.edit_cells(call, text, old_string, new_string, replace_all)
        if in_cells:
            return in_cells
    if old_string:
        return substitute(call, text, old_string, new_string, replace_all)
    if text:
        raise ToolError("old_string is empty. Give the text to replace, or use Write.")
    return new_string, "at line 1"


def _current(call: Call, path: Path, may_be_unread: bool = False) -> bytes | None:
    """The bytes that the model may change, or None for a new file."""
    if not os.path.lexists(path):
        return None
    data = disk.read_whole(path)
    if data is None:
        raise _too_large(call, path)
    if may_be_unread and not seen.was_read(call, path):
        call.require_visible(path)  # the result, or a hint, would show its lines
    else:
        seen.require_current(call, path, data)
    return data


def _encoded(call: Call, path: Path, old: bytes | None, text: str, encoding: Encoding) -> bytes:
    """The file's new bytes, if it can take them."""
    new = encoding.encode(text)
    if len(new) > disk.MAX_FILE_BYTES:
        raise _too_large(call, path)
    if old is not None and new != old:
        disk.require_writable(path)
    return new


def _diff(before: str, after: str) -> str:
    from minikit.common import diffs

    return valid_unicode(diffs.between(with_lf(before), with_lf(after)))


def _too_large(call: Call, path: Path) -> ToolError:
    return ToolError(f"{call.workspace.show(path)} is {disk.OVER_THE_LIMIT}. Use Bash.")


def _require_encodable(text: str, encoding: Encoding) -> None:
    try:
        text.encode(encoding.codec)
    except UnicodeEncodeError as error:
        letter = text[error.start]
        raise ToolError(
            f"The file's encoding, {encoding.codec}, cannot hold {letter!r} (U+{ord(letter):04X}). "
            "Use an escape or another character, or set encoding if that one is wrong."
        ) from error


def _require_no_guess(before: str, after: str, encoding: Encoding) -> None:
    """ASCII, and letters that an edit only keeps, have the same bytes if the guess is wrong."""
    if not encoding.is_guess:
        return
    old, new = (Counter(re.findall(r"[^\0-\x7f]", text)) for text in (before, after))
    for letter in new - old:
        raise ToolError(
            f"The file's encoding is only guessed to be {encoding.codec}, so {letter!r} could get "
            "the wrong bytes. Nothing was written. Set encoding to the one that the file is in."
        )


def _usual_ending(text: str) -> str:
    return "\r\n" if text.count("\r\n") * 2 > text.count("\n") else line_separator(text)


# Nothing in the file is run to find out whether an edit has left it unparsable.
def _syntax_warning(path: Path, before: str, after: str) -> str:
    """A file that did not parse before may be a template or a dialect, so it gets no warning."""
    if path.suffix.lower() not in _LANGUAGES:
        return ""
    language, find_fault = _LANGUAGES[path.suffix.lower()]
    if max(len(before), len(after)) > (MAX_YAML_CHARS if language == "YAML" else MAX_CHARS):
        return ""
    try:
        fault = find_fault(with_lf(after))
        if not fault or find_fault(with_lf(before)):
            return ""
    except (RecursionError, MemoryError, ValueError):  # too deep to tell, or not valid Unicode
        return ""
    return f"\nWarning: the file no longer parses as {language}: {fault[:MAX_FAULT_CHARS]}"


def _python(text: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # or an odd escape is printed on the screen
            ast.parse(text)
    except SyntaxError as error:
        return f"{error.msg} (at line {error.lineno})" if error.lineno else error.msg
    return ""


def _json(text: str) -> str:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return f"{error.msg} (at line {error.lineno}, column {error.colno})"
    return ""


def _toml(text: str) -> str:
    import tomllib

    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        return str(error).replace("end of document", f"line {len(text.splitlines())}, the end")
    return ""


def _yaml(text: str) -> str:
    import yaml

    try:
        # Composing builds no values, so an application's own tags, such as !Ref, are no fault.
        list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        where = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        return f"{error.problem}{where}"
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        return f"{error.reason} (at line {line})"
    return ""


_LANGUAGES: dict[str, tuple[str, Callable[[str], str]]] = {
    ".py": ("Python", _python),
    ".pyi": ("Python", _python),
    ".json": ("JSON", _json),
    ".ipynb": ("JSON", _json),
    ".toml": ("TOML", _toml),
    ".yaml": ("YAML", _yaml),
    ".yml": ("YAML", _yaml),
}
