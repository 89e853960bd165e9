"""The tool apply_patch: Edit's rules, for several files at once."""

import math
import os
from contextlib import ExitStack
from pathlib import Path

from minikit.common import patches
from minikit.common.encoding import line_separator, with_lf
from minikit.common.paths import with_home
from minikit.prompts import prompt
from minikit.tools.call import Call, ToolError
from minikit.tools.files import disk, matching, seen
from minikit.tools.files.edit import File, require_encodable, usual_ending
from typedefs import ToolResult, text_block


class _Draft(File):
    """A file, and what the patch has made of it so far. `now` is None if there is no such file."""

    def __init__(self, call: Call, name: str, may_be_unread: bool) -> None:
        super().__init__(call, name, "", may_be_unread)
        self.now = None if self.old is None else self.text
        self.mode = None if self.old is None else self.path.stat().st_mode & 0o7777
        self.origin = ""  # the file that was moved here
        self.is_moved = False


def apply_patch(call: Call, input: str) -> ToolResult:
    drafts: dict[Path, _Draft] = {}
    with call.project.edit_lock:
        try:
            for section in patches.parse(input):
                _take(call, section, drafts)
            changes = {draft: _change(draft) for draft in drafts.values()}
        except ValueError as error:
            raise ToolError(prompt("tools/patch-malformed", reason=error)) from error
        except ToolError as error:
            raise ToolError(f"No file was changed. {error}") from error
        if not call.is_preview:
            _write({draft: new for draft, (new, _, _) in changes.items()})
    _, reports, diffs = zip(*changes.values(), strict=True)
    return ToolResult([text_block("\n".join(filter(None, reports)))], diff="".join(diffs)[:-1])


def _take(call: Call, section: patches.Section, drafts: dict[Path, _Draft]) -> None:
    def draft_of(name: str, may_be_unread: bool = True) -> _Draft:
        path = call.resolve(name)
        return drafts.get(path) or drafts.setdefault(path, _Draft(call, name, may_be_unread))

    file = draft_of(section.path, section.action != "Add")
    require_encodable(section.text("+"), file.encoding)
    if section.action == "Add":
        file.now = section.text("+").replace("\n", usual_ending(file.text))
        return
    if file.now is None:
        raise disk.not_found(call, file.path)
    if section.action == "Update" and file.is_binary:
        raise ToolError(f"{file.shown} is a binary file, so it cannot be edited as text.")
    file.now = _patched(file, file.now, section.hunks)
    target = draft_of(section.target) if section.target else file
    if section.action == "Update" and target is file:
        return
    if os.path.islink(call.cwd / with_home(section.path, call.project.environ)):
        raise ToolError(f"{section.path} is a link. Use Bash to move or delete it.")
    if target is not file:
        if target.now is not None:
            raise ToolError(f"{target.shown} exists. To replace it, delete it first in the patch.")
        for name in ("now", "text", "encoding", "codec", "mode", "is_unread"):
            setattr(target, name, getattr(file, name))
        target.origin, file.is_moved = file.shown, True
    file.now = None


def _patched(file: _Draft, text: str, hunks: list[patches.Hunk]) -> str:
    """The format wants each hunk to name one place. OpenAI's tools take the first of several."""
    ending = usual_ending(text)
    lacks_ending = text[-1:] not in ("", line_separator(text))
    lines = matching.split_lines(text + ending * lacks_ending, line_separator(text))
    reached = 0
    for number, hunk in enumerate(file.call.checked(hunks), 1):
        old, new = hunk.side("-"), hunk.side("+")
        which = f"Hunk {number} of {file.shown}"
        for anchor in hunk.anchors:
            if not any(anchor in line for line in lines):
                raise ToolError(f"{which}: no line has {anchor!r}. Correct it, or use a bare @@.")
        places = _places(file.call, lines, hunk, reached)
        if not places:
            hint = matching.hint(file.call, with_lf("".join(lines)), "\n".join(old))
            raise ToolError(f"{which}: its context and - lines were not found.{hint}")
        if len(places) > 1:  # hunks come in the file's order, so the later ones may settle it
            limit = len(lines)
            for later in reversed(hunks[number:]):
                fits = _places(file.call, lines, later, reached)
                limit = max(
                    (at for at in fits if at + len(later.side("-")) <= limit), default=limit
                )
            places = [at for at in places if at + len(old) <= limit] or places
        if len(places) > 1:
            numbers = ", ".join(str(at + 1) for at in places[:10])
            raise ToolError(prompt("tools/patch-ambiguous", hunk=which, lines=numbers))
        span = slice(places[0], places[0] + len(old))
        own = iter(lines[span])  # the lines that it only repeats keep their own bytes
        pairs = [(line, line[1:] + ending if line[0] == "+" else next(own)) for line in hunk.lines]
        lines[span] = [spelling for line, spelling in pairs if line[0] != "-"]
        reached = span.start + len(new)
    return "".join(lines).removesuffix(ending * lacks_ending)


def _places(call: Call, lines: list[str], hunk: patches.Hunk, reached: int) -> list[int]:
    """Where the hunk could start. Places from `reached` on are preferred."""
    tops: list[int] | None = None
    for anchor in hunk.anchors:
        found = [at for at, line in enumerate(lines) if anchor in line]
        tops = _under(
            call, lines, tops, [at for at in found if lines[at].strip() == anchor] or found
        )
    if old := hunk.side("-"):
        places = matching.places_of(call, lines, old, tops[0] if tops else 0)
        if hunk.is_at_end:
            return places[-1:]
        places = _under(call, lines, tops, [at for at in places if at >= reached] or places)
    else:
        places = [len(lines)] if tops is None or hunk.is_at_end else [top + 1 for top in tops]
    return [at for at in places if at >= reached] or places


def _under(call: Call, lines: list[str], tops: list[int] | None, found: list[int]) -> list[int]:
    """Those found in the indented block of any top line, or else the first after each."""
    if tops is None:
        return found
    depths = [len(line) - len(line.lstrip()) if line.strip() else math.inf for line in lines]
    inside: set[int] = set()
    following: set[int] = set()
    for top in call.checked(tops):
        ends = (at for at in range(top + 1, len(lines)) if depths[at] <= depths[top])
        end, after = next(ends, len(lines)), [at for at in found if at >= top]
        inside.update(at for at in after if at < end)
        following.update(after[:1])
    return sorted(inside or following)


def _change(file: _Draft) -> tuple[bytes | None, str, str]:
    """The file's new bytes, what the model is told, and the diff."""
    header = f"diff --git a/{file.shown} b/{file.shown}\n"
    if file.now is None:
        if file.old is not None:
            disk.require_writable(file.path)
        if file.is_moved or file.old is None:
            return None, "", ""
        diff = f"{header}deleted\n{file.prepare('', '')[1].diff}"
        return None, f"Deleted {file.shown}.", diff.removesuffix("\n") + "\n"
    verb = f"Moved {file.origin} to" if file.origin else "Created" if file.old is None else "Edited"
    new, result = file.prepare(file.now, f"{verb} {file.shown}.")
    header += f"moved from {file.origin}\n" if file.origin else ""
    return new, result.text, (header + result.diff).removesuffix("\n") + "\n"


def _write(contents: dict[_Draft, bytes | None]) -> None:
    """Removals come last, so that a crash loses no text. A failure takes back what was done."""
    with ExitStack() as rollback:
        for file, new in sorted(contents.items(), key=lambda pair: pair[1] is None):
            file.call.checkpoint()
            disk.put(file.path, file.old, new, file.mode)
            rollback.callback(disk.put, file.path, new, file.old, file.mode)
        rollback.pop_all()
    for file, new in contents.items():
        if new is None:
            seen.forget(file.call, file.path)
        elif not file.is_unread:
            seen.remember(file.call, file.path, new, file.codec)
