"""Searches with ripgrep, which is told to see exactly what `Scope.walk` sees."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from typing import NamedTuple

from minikit.common.paths import repository_root
from minikit.tools.search.scope import Scope

_FLAGS = (
    *("--no-config", "--no-messages", "--no-ignore-messages", "--null", "--no-mmap"),
    *("--hidden", "--glob=!.git", "--no-ignore-dot", "--no-ignore-global"),
)


class Query(NamedTuple):
    pattern: str
    ignore_case: bool
    multiline: bool
    only_matching: bool
    before: int
    after: int


class Line(NamedTuple):
    path: str
    number: int
    text: str
    matched: bool  # False for a line of context


class Declined(Exception):
    """Ripgrep is absent or cannot do this search, so Python must."""


def files(scope: Scope) -> list[str]:
    output = os.fsdecode(_run(scope, "--files", *_everywhere(scope)))
    return f"\0{output}".removesuffix("\0").split("\0./")[1:]


def counts(scope: Scope, query: Query, most: int | None) -> dict[str, int]:
    """The matching lines in each file, or for a multiline query the matches, up to `most`."""
    flags = ["--count-matches" if query.multiline else "--count"]
    flags += [f"--max-count={most}"] if most else []
    output = os.fsdecode(_run(scope, *flags, *_flags(query), *_everywhere(scope)))
    return {path: int(count) for path, count in re.findall(r"\./([^\0]*)\0(\d+)", output)}


def lines(scope: Scope, query: Query, paths: list[str], limit: int) -> list[Line]:
    """The first `limit` lines of output or more for each file, in the order given."""
    output = _run(
        scope,
        *_flags(query),
        *(["--only-matching"] if query.only_matching else []),
        *(f"--before-context={query.before}", f"--after-context={query.after}"),
        *(f"--max-count={limit}", "--max-columns=4000", "--max-columns-preview"),
        *("--line-number", "--no-context-separator", "--threads=1", "--text"),
        *(f"./{path}" for path in paths),
    )
    found = re.findall(rb"(?m)^\./([^\0]*)\0(\d+)([:-])(.*?)\r?\n", output)
    return [
        Line(os.fsdecode(path), int(number), text.decode(errors="replace"), mark == b":")
        for path, number, mark, text in found
    ]


def _everywhere(scope: Scope) -> list[str]:
    """The arguments that cover the scope."""
    if scope.file:
        return ["--text", f"./{scope.file}"]
    # Unlike --glob, a file type does not bring back what .gitignore leaves out.
    flags = [f"--type-add=wanted:{name}" for name in scope.names]
    if flags:
        flags.append("--type=wanted")
    if repository_root(scope.root) is None:
        # Outside a repository ripgrep reads every parent's rules or none, and we want some.
        if scope.inherited_rules().rules:
            raise Declined
        flags += ["--no-require-git", "--no-ignore-parent"]
    return [*flags, "./"]


def _run(scope: Scope, *arguments: str) -> bytes:
    call = scope.call
    program = shutil.which("rg", path=call.project.environ.get("PATH", os.defpath))
    # A relative entry in PATH would let a project supply the program.
    if program is None or not os.path.isabs(program):
        raise Declined
    with subprocess.Popen(
        [program, *_FLAGS, *arguments],
        # Given a folder by name, ripgrep misapplies the anchored rules of its parents.
        cwd=scope.root,
        env=call.project.environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            while True:
                call.checkpoint()
                with suppress(subprocess.TimeoutExpired):
                    output, complaint = process.communicate(timeout=0.1)
                    break
        finally:
            process.kill()
    # A failure with no complaint means no match, or that some files could not be read.
    if process.returncode < 0 or (process.returncode and complaint and not output):
        raise Declined
    return output


def _flags(query: Query) -> list[str]:
    # Ripgrep reads its pattern as UTF-8, whatever the locale.
    pattern = os.fsdecode(query.pattern.encode("utf-8", "surrogatepass"))
    return [
        "--with-filename",
        "--ignore-case" if query.ignore_case else "--case-sensitive",
        *(["--multiline", "--multiline-dotall"] if query.multiline else ["--crlf"]),
        *("--regexp", pattern),
    ]
