"""Glob, Grep and LS. Each expectation holds with ripgrep and without it."""

import os
import shutil
import sys

import pytest

from harness import git
from minikit.tools.search import pygrep

IGNORED_TREE = {
    ".gitignore": "*.log\r\n!keep.log\n/top\nbuild/\nsrc/gen/*.py\n# note\nout/**\ntrail  \n\\#x\n",
    "src/.gitignore": "local\n!debug.log\n",
    ".ignore": "a.py\n",
    **dict.fromkeys(["a.py", ".hidden/b", "keep.log", "src/top", "src/build", "local"], "hit"),
    **dict.fromkeys(["src/debug.log", "src/gen/kept.txt", "src/gen/deep/c.py"], "hit"),
    **dict.fromkeys(["x.log", "top", "build/keep.log", "src/local", "src/gen/d.py"], "hit"),
    **dict.fromkeys(["out/a/b", "trail", "#x", "src/y.log"], "hit"),
}
IN_SRC = ["src/build", "src/debug.log", "src/gen/deep/c.py", "src/gen/kept.txt", "src/top"]


def plant(tools, files):
    for name, content in files.items():
        tools.put(name, content)


def grep(tools, pattern, **options):
    return tools.ok("Grep", pattern=pattern, **options).split("\n")


def content(tools, pattern, **options):
    return grep(tools, pattern, output_mode="content", **options)


def glob(tools, pattern, **options):
    return sorted(tools.ok("Glob", pattern=pattern, **options).split("\n"))


@pytest.mark.parametrize("repository", [True, False])
def test_ignore_files_are_honoured(searcher, repository):
    plant(searcher, IGNORED_TREE | ({".git/HEAD": "hit"} if repository else {}))
    visible = [".hidden/b", "a.py", "keep.log", "local", *IN_SRC]
    assert grep(searcher, "hit") == visible
    assert glob(searcher, "**") == sorted([*visible, ".gitignore", ".ignore", "src/.gitignore"])
    assert glob(searcher, "**/*.log") == ["keep.log", "src/debug.log"]
    assert grep(searcher, "hit", glob="*.log") == ["keep.log", "src/debug.log"]
    assert grep(searcher, "hit", path="src") == IN_SRC
    assert grep(searcher, "hit", path="build") == ["build/keep.log"]
    assert grep(searcher, "hit", path="x.log") == ["x.log"]


def test_a_repository_has_its_own_rules(searcher):
    plant(searcher, {".git/info/exclude": "private\n", ".gitignore": "*.log\n", "private": "hit"})
    plant(searcher, {"inner/.git/HEAD": "hit", "inner/a.log": "hit", "b.log": "hit"})
    assert grep(searcher, "hit") == ["inner/a.log"]


def test_a_worktree_shares_its_repository_s_exclusions(searcher):
    main = searcher.folder / "main/.git"
    plant(searcher, {main / "info/exclude": "private\n", main / "worktrees/w/commondir": "../..\n"})
    plant(searcher, {"w/.git": f"gitdir: {main}/worktrees/w\n", "w/private": "hit", "w/a": "hit"})
    assert grep(searcher, "hit", path="w") == ["w/a"]


def test_rules_above_a_project_that_is_no_repository_do_not_count(local):
    (local.folder.parent / ".gitignore").write_text("*\n")
    local.put("a", "hit")
    for tools in (local, local.restarted(PATH="")):
        assert grep(tools, "hit") == ["a"]


@pytest.mark.skipif(not shutil.which("rg"), reason="ripgrep is not installed")
def test_ripgrep_is_used_without_the_user_s_config(local):
    config = local.home / "rgrc"
    config.write_text("--invert-match\n")
    local.put("a", "a" * 60 + "!\naa\n")
    tools = local.restarted(PATH=os.environ["PATH"], RIPGREP_CONFIG_PATH=str(config))
    assert content(tools, "^(a|aa)+$") == ["a:2:aa"]  # beyond the Python engine


def test_a_pattern_that_would_hang_python_is_stopped(local, monkeypatch):
    monkeypatch.setattr(pygrep, "MAX_MATCH_SECONDS", 0.2)
    local.put("a", "a" * 60 + "!\naa\n")
    tools = local.restarted(PATH="")
    assert content(tools, "^(a+)+$") == ["a:2:aa"]
    assert "takes too long" in tools.error("Grep", pattern="^(a|aa)+$")


def test_binary_files_links_and_pipes_are_skipped(searcher):
    plant(searcher, {"text": "hit", "binary": b"hit\n\0", "late": b"hit\n" * 50_000 + b"\0"})
    (searcher.folder / "link").symlink_to("text")
    (searcher.folder / "loop").symlink_to(".")
    os.mkfifo(searcher.folder / "pipe")
    assert content(searcher, "hit") == ["text:1:hit"]
    assert "binary" not in grep(searcher, "hit")
    assert glob(searcher, "**/*") == ["binary", "late", "text"]
    assert "not a regular file" in searcher.error("Grep", pattern="hit", path="pipe")


@pytest.mark.parametrize("data", [b"hit\0", b"\0\nhit\n", b"hit\n" * 50_000 + b"\0"], ids=len)
@pytest.mark.parametrize("options", [{}, {"-o": True}, {"-C": 1}, {"multiline": True}], ids=str)
def test_a_binary_file_that_is_named_is_searched_but_not_shown(searcher, data, options):
    searcher.put("a.bin", data)
    (line,) = content(searcher, "hit.?", path="a.bin", **options)
    assert line.startswith("Binary file matches: a.bin.")
    assert content(searcher, "miss", path="a.bin", **options) == ["No matches."]
    assert grep(searcher, "hit", path="a.bin", **options) == ["a.bin"]


def test_a_named_file_in_utf16_is_not_binary(searcher):
    searcher.put("wide", "hit\n".encode("utf-16"))
    assert content(searcher, "hit", path="wide") == ["wide:1:hit"]


def test_encodings_and_line_endings(searcher):
    plant(searcher, {"crlf": "x\r\nhit\r\n", "bom": "\ufeffhit", "latin": b"\xe9\nhit\n"})
    searcher.put("wide", "é\r\nhit\r\n".encode("utf-16"))
    assert content(searcher, "^hit$") == ["bom:1:hit", "crlf:2:hit", "latin:2:hit", "wide:2:hit"]


@pytest.mark.parametrize(
    ("pattern", "options", "expected"),
    [
        ("one", {}, ["a:1:one", "a:6:one one", "b:1:one"]),
        ("TWO", {"-i": True, "-n": False}, ["a:two"]),
        ("two|4", {"-A": 1}, ["a:2:two", "a-3-", "a:4:f(4)", "a-5--x Éa"]),
        ("one", {"-B": 1}, ["a:1:one", "--", "a-5--x Éa", "a:6:one one", "--", "b:1:one"]),
        ("two", {"-C": 1}, ["a-1-one", "a:2:two", "a-3-"]),
        ("two", {"context": 1, "-A": 0}, ["a-1-one", "a:2:two"]),
        ("on", {"-o": True, "path": "a"}, ["a:1:on", "a:6:on", "a:6:on"]),
        ("w*", {"-o": True}, ["a:2:w"]),
        ("^$", {}, ["a:3:"]),
        ("-x", {}, ["a:5:-x Éa"]),
        (r"\b\p{Lu}[[:lower:]]\b", {"-o": True}, ["a:5:Éa"]),
        (r"(?<=f\()\d", {}, ["a:4:f(4)"]),
        (r"(one) \1", {}, ["a:6:one one"]),
        (r"two.*?\(", {"multiline": True}, ["a:2:two", "a:3:", "a:4:f(4)"]),
        (r"e\nt", {"multiline": True, "-o": True}, ["a:1:e", "a:2:t"]),
        (r"one\ntwo", {}, ["No matches. To match across lines, set multiline."]),
        (r"one\stwo", {}, ["No matches."]),
    ],
)
def test_content(searcher, pattern, options, expected):
    plant(searcher, {"a": "one\ntwo\n\nf(4)\n-x Éa\none one\n", "b": "one"})
    assert content(searcher, pattern, **options) == expected


def test_counts_and_filters(searcher):
    plant(searcher, {"a.py": "x x\nx\n", "s/b.py": "x", "s/c.ts": "x", "s/t/d.tsx": "x"})
    assert grep(searcher, "x", output_mode="count", type="python") == ["a.py:2", "s/b.py:1"]
    assert grep(searcher, "x", glob="*.{ts,tsx}") == ["s/c.ts", "s/t/d.tsx"]
    assert grep(searcher, "x", glob="a.py, *.tsx") == ["a.py", "s/t/d.tsx"]
    assert grep(searcher, "x", glob="s/*") == ["s/b.py", "s/c.ts"]
    assert grep(searcher, "x", glob="!t/ !*.py") == ["s/c.ts"]
    assert grep(searcher, "x", glob="s/**", type="py") == ["s/b.py"]
    assert grep(searcher, "x", glob="[a-c].*", type="ts") == ["s/c.ts"]
    assert grep(searcher, "x", type="tsx") == ["s/t/d.tsx"]


def test_results_are_bounded_and_paged(searcher):
    plant(searcher, {f"f{number:03}": "hit\nhit\n" for number in range(230)})
    files = grep(searcher, "hit")
    assert files[199] == "f199"
    assert files[200].startswith("[230 files match; more follow")
    assert grep(searcher, "hit", offset=228) == ["f228", "f229"]
    *lines, note = content(searcher, "hit", offset=451, head_limit=2)
    assert lines == ["f225:2:hit", "f226:1:hit"]
    assert "460 matches in 230 files" in note
    assert "offset=453" in note
    assert len(content(searcher, "hit", head_limit=0)) == 460
    assert "all before offset 999" in content(searcher, "hit", offset=999)[0]
    assert "[30 older files left out" in searcher.ok("Glob", pattern="*")


def test_long_lines_are_cut(searcher):
    searcher.put("a", ("é" * 9000 + "hit\n") * 100)
    *lines, note = content(searcher, "hit")
    assert lines[0] == "a:1:" + "é" * 500 + "... [line cut]"
    assert f"offset={len(lines)}" in note
    assert len(lines) < 100


def test_bad_searches_are_explained(searcher):
    searcher.put("a")
    assert "not a valid regular expression" in searcher.error("Grep", pattern="f(")
    assert "does not exist" in searcher.error("Grep", pattern="a", path="nowhere")
    assert "must be a folder" in searcher.error("Glob", pattern="*", path="a")
    assert "Give the folder as `path`" in searcher.error("Glob", pattern="../*")
    assert "use **/*.py" in searcher.ok("Glob", pattern="*.py")


def test_glob_has_braces_and_lists_the_newest_first(searcher):
    for time, name in enumerate(["s/old.ts", "top.ts", "s/t/new.tsx", "s/other.js"]):
        os.utime(searcher.put(name), (time, time))
    assert searcher.ok("Glob", pattern="**/*.{ts,tsx}") == "s/t/new.tsx\ntop.ts\ns/old.ts"
    assert glob(searcher, "*.ts") == ["top.ts"]
    assert glob(searcher, "*.ts", path="s") == ["s/old.ts"]
    assert glob(searcher, "s/t/**") == glob(searcher, "s/t/new.tsx") == ["s/t/new.tsx"]
    assert glob(searcher, "{top.ts,s/t/*}") == ["s/t/new.tsx", "top.ts"]
    assert glob(searcher, f"{searcher.folder}/s/?ld.[st]s") == ["s/old.ts"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_text_can_be_found_and_then_edited(searcher):
    path = searcher.put(os.fsdecode(b"caf\xe9\n:1"), "hit")
    name = r"caf\xe9\x0a:1"
    assert glob(searcher, "caf*") == grep(searcher, "hit") == [name]
    assert content(searcher, "hit") == [f"{name}:1:hit"]
    assert searcher.ok("LS") == f"./\n  {name}"
    searcher.ok("Read", file_path=name)
    searcher.ok("Edit", file_path=name, old_string="hit", new_string="miss")
    assert path.read_text() == "miss"
    assert searcher.reminders() == []


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_escapes_reach_no_plain_name_and_no_link(tools):
    tools.put("é.env", "secret")
    (tools.folder / os.fsdecode(b"\xff")).symlink_to("é.env")
    for name in (r"\xc3\xa9.env", r"é\x2eenv", r"\xff"):
        assert "does not exist" in tools.error("Read", file_path=name)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_what_is_ignored_is_what_git_ignores(searcher):
    plant(searcher, IGNORED_TREE)
    git(searcher.folder, "init", "-q")
    listed = git(searcher.folder, "ls-files", "--others", "--exclude-standard")
    assert glob(searcher, "**/*") == sorted(listed.split())


def test_ls_shows_a_tree_and_what_it_left_out(tools):
    plant(tools, {".git/HEAD": "", ".gitignore": "*.log", "a.log": "", "s/t/a.py": "", "s.txt": ""})
    plant(tools, {f"big/{number}": "" for number in range(510)})
    (tools.folder / "empty").mkdir()
    (tools.folder / "link").symlink_to("s")
    assert tools.ok("LS", ignore=[".git*"]).split("\n") == [
        "./",
        "  big/ [510 entries left out]",
        "  empty/",
        "  link -> s",
        "  s/",
        "    t/",
        "      a.py",
        "  s.txt",
    ]
    assert tools.ok("LS", path="s", ignore=["t/"]) == "s/\n[Empty, or all ignored.]"
    assert tools.ok("LS", path="big").endswith("[10 more entries left out. Use Glob.]")


def test_ls_opens_only_so_many_folders(local):
    for number in range(101):
        (local.folder / f"{number:03}").mkdir()
    assert local.ok("LS").endswith("  098/\n  099/ [not opened]\n  100/ [not opened]")


def test_glob_finds_what_its_pattern_names_or_says_why_not(searcher):
    plant(searcher, {".gitignore": "dist/", "dist/a/b.js": "", "app/[lang]/p.tsx": ""})
    searcher.put(searcher.home / "private.js")
    searcher.link("inside", "app")
    searcher.link("outside", searcher.home)
    assert glob(searcher, "dist/**/*.js") == ["dist/a/b.js"]
    for pattern in ("app/[lang]/*.tsx", "**/[lang]/*", "inside/**/*.tsx"):
        assert glob(searcher, pattern) == ["app/[lang]/p.tsx"]
    nothing = "No files match. Ignored folders and links are skipped unless given as `path`."
    for pattern in ("outside/*.js", "**/*.js"):
        assert searcher.ok("Glob", pattern=pattern) == nothing
    searcher.hide("dist")
    for pattern in ("dist/**/*.js", "**/*.js"):
        assert searcher.ok("Glob", pattern=pattern) == nothing
