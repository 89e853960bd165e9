"""The Grep tool: reads its many options, picks an engine, and lays out one page of results."""

import re
from collections.abc import Iterator
from typing import Any, Protocol

from minikit.tools.call import Call, ToolError
from minikit.tools.search import pygrep, ripgrep
from minikit.tools.search.ripgrep import Line, Query
from minikit.tools.search.scope import Scope, at_any_depth

DEFAULT_RESULTS = 200
MAX_RESULTS = 2_000
MAX_LINE_CHARS = 500
MAX_OUTPUT_CHARS = 30_000
MAX_CONTEXT = 200
FILES_PER_BATCH = 200

# Ripgrep's own table differs between versions. A type that is not here is taken as an extension.
_TYPES = {
    "py python": "py,pyi",
    "js javascript": "js,jsx,mjs,cjs,vue",
    "ts typescript": "ts,tsx,mts,cts",
    "c": "c,h",
    "cpp c++": "cpp,cc,cxx,hpp,hh,hxx,h,inl",
    "rust": "rs",
    "ruby": "rb,gemspec,rake",
    "csharp": "cs",
    "kotlin": "kt,kts",
    "haskell": "hs,lhs",
    "elixir": "ex,exs",
    "perl": "pl,pm",
    "sh shell bash": "sh,bash,zsh",
    "md markdown": "md,markdown,mdx",
    "yaml yml": "yaml,yml",
    "html": "html,htm",
    "css": "css,scss",
}


class Engine(Protocol):
    """The modules `ripgrep` and `pygrep`. Their paths have not yet been through `Scope.select`."""

    def counts(self, scope: Scope, query: Query, most: int | None) -> dict[str, int]: ...

    def lines(self, scope: Scope, query: Query, paths: list[str], limit: int) -> list[Line]: ...


def grep(call: Call, pattern: str, path: str = ".", **options: Any) -> str:
    if "\0" in pattern:
        raise ToolError("`pattern` cannot hold a NUL character.")
    scope = _scope(call, path, options.get("glob", ""), options.get("type", ""))
    only_matching = options.get("-o", False)
    around = options.get("-C", options.get("context", 0))
    query = Query(
        pattern,
        ignore_case=options.get("-i", False),
        multiline=options.get("multiline", False),
        only_matching=only_matching,
        before=0 if only_matching else min(options.get("-B", around), MAX_CONTEXT),
        after=0 if only_matching else min(options.get("-A", around), MAX_CONTEXT),
    )
    try:
        report = _search(ripgrep, scope, query, options)
    except ripgrep.Declined:
        report = _search(pygrep, scope, query, options)
    if report:
        return report
    if not query.multiline and ("\n" in pattern or r"\n" in pattern):
        return "No matches. To match across lines, set multiline."
    return "No matches."


def _scope(call: Call, path: str, globs: str, kind: str) -> Scope:
    scope = Scope.of(call, path)
    if scope.file:
        return scope
    # Commas and spaces separate globs, except inside braces.
    words = [word.rstrip("/") for word in re.findall(r"(?:\{[^}]*\}|[^\s,])+", globs)]
    include = [[at_any_depth(word) for word in words if not word.startswith("!")]]
    exclude = [at_any_depth(word[1:]) for word in words if word.startswith("!")]
    if kind := kind.lstrip("*."):
        known = (_TYPES[names] for names in _TYPES if kind.lower() in names.split())
        include.append([f"**/*.{extension}" for extension in next(known, kind).split(",")])
    return scope._replace(include=[group for group in include if group], exclude=exclude)


def _search(engine: Engine, scope: Scope, query: Query, options: dict[str, Any]) -> str:
    start = options.get("offset", 0)
    # Claude Code takes a head_limit of 0 to mean all.
    end = start + min(options.get("head_limit", DEFAULT_RESULTS) or MAX_RESULTS, MAX_RESULTS)
    mode = options.get("output_mode", "files_with_matches")
    counts = engine.counts(scope, query, 1 if mode == "files_with_matches" else None)
    paths = sorted(scope.select(list(counts)))
    if not paths:
        return ""
    if mode == "files_with_matches":
        rows = [scope.show(path) for path in paths[start:end]]
        return _page(rows, start, len(paths), f"{len(paths)} files match")
    summary = f"{sum(counts[path] for path in paths)} matches in {len(paths)} files"
    if mode == "count":
        rows = [f"{scope.show(path)}:{counts[path]}" for path in paths[start:end]]
        return _page(rows, start, len(paths), summary)

    if scope.file and any("\0" in block for block in pygrep.blocks(scope, scope.file)):
        return f"Binary file matches: {scope.show(scope.file)}. To see where, use grep -a in Bash."
    lines: list[Line] = []
    for batch in _batches(paths, counts, end + 1):
        found = engine.lines(scope, query, batch, end + 1)
        lines += [line for line in found if line.text or not query.only_matching]
        if len(lines) > end:
            break
    rows = _layout(lines[start:end], scope, query, numbered=options.get("-n", True))
    return _page(rows, start, len(lines), summary)


def _batches(paths: list[str], counts: dict[str, int], wanted: int) -> Iterator[list[str]]:
    """Each has only as many files as a page needs, however many match."""
    batch: list[str] = []
    for path in paths:
        batch.append(path)
        if len(batch) == FILES_PER_BATCH or sum(counts[each] for each in batch) >= wanted:
            yield batch
            batch = []
    if batch:
        yield batch


def _layout(lines: list[Line], scope: Scope, query: Query, numbered: bool) -> list[str]:
    rows = []
    for previous, line in zip([None, *lines], lines, strict=False):
        mark = ":" if line.matched else "-"
        number = f"{line.number}{mark}" if numbered else ""
        text = line.text[:MAX_LINE_CHARS]
        if len(line.text) > MAX_LINE_CHARS:
            text += "... [line cut]"
        gap = previous and (previous.path, previous.number + 1) != (line.path, line.number)
        divider = "--\n" if gap and (query.before or query.after) else ""
        rows.append(f"{divider}{scope.show(line.path)}{mark}{number}{text}")
    return rows


def _page(rows: list[str], start: int, known: int, summary: str) -> str:
    """As many rows as fit, and where to go on if there are more than that."""
    shown: list[str] = []
    size = 0
    for row in rows:
        size += len(row) + 1
        if size > MAX_OUTPUT_CHARS:
            break
        shown.append(row)
    if not shown:
        return f"[{summary}, all before offset {start}.]" if start else f"[{summary}, all empty.]"
    if (end := start + len(shown)) < known:
        shown.append(f"[{summary}; more follow. Narrow the search, or continue with offset={end}.]")
    return "\n".join(shown)
