"""Instruction files and their @file imports."""

import pytest


def given(tools):
    """The last line of each file that the model is given, and what the user is told."""
    output = tools.hook("UserPromptSubmit")
    blocks = output.get("hookSpecificOutput", {}).get("additionalContextPre", [])
    return [block["text"].split("\n")[-2] for block in blocks], output.get("systemMessage", "")


def test_every_instruction_file_counts(tools):
    names = ["CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md", "CLAUDE.local.md"]
    for name in names:
        tools.put(name, name)
    assert given(tools) == (names, "")


def test_imports_start_from_the_importing_file_and_come_once(tools):
    tools.put("CLAUDE.md", "@docs/a.md and @AGENTS.md\nTop")
    tools.put("AGENTS.md", "Agents")
    tools.put("docs/a.md", "@b.md @../CLAUDE.md @a.md\nA")
    changing = tools.put("docs/b.md", "B".encode("utf-16"))
    tools.put("b.md", "Not this")
    assert given(tools) == (["Top", "A", "B", "Agents"], "")
    changing.write_text("New")
    assert given(tools) == (["New"], "")


@pytest.mark.parametrize(
    "text",
    [
        "See @d/a.md.",
        "(@d/a.md), then",
        "- **@d/a.md**: rules",
        "@./d/a.md#style",
        "@d\\a.md",
        "@d/with\\ space.md",
        '@"d/with space.md"',
        "```\ncode\n```\n@d/a.md",
        "`a` @d/a.md `b`",
        "A stray ` tick\n\n@d/a.md and `b`",
    ],
)
def test_imports_as_people_write_them(local, text):
    local.put("d/a.md", "Imported")
    local.put("d/with space.md", "Imported")
    local.put("CLAUDE.md", f"{text}\nTop")
    assert given(local) == (["Top", "Imported"], "")


@pytest.mark.parametrize(
    "text",
    [
        "Write `see @a.md` or ``x ` @a.md ``",
        "```py\n\n@a.md\n```",
        "````\n```\n\n@a.md\n```\n````",
        "1. Step\n   ~~~\n   @a.md\n   ~~~",
        "```\nnever closed\n\n@a.md",
        "<!-- @a.md -->",
        "Mail me@a.md or https://example.com/@a.md",
        "Ask @alice, use @types/node, look in @src/ @ noon",
    ],
)
def test_what_is_not_an_import(local, text):
    local.put("a.md", "Imported")
    local.put("src/b")
    local.put("CLAUDE.md", f"{text}\nTop")
    assert given(local) == (["Top"], "")


def test_imports_are_bounded_and_a_missing_one_is_named(local):
    local.put("CLAUDE.md", "@1.md @gone.md @big.md @bigger.md\n0")
    for number in range(1, 8):
        local.put(f"{number}.md", f"@{number + 1}.md\n{number}")
    for name in ("big", "bigger"):
        local.put(f"{name}.md", "x" * 300_000 + f"\n{name}")
    texts, warnings = given(local)
    assert texts == [*"012345", "big"]
    named = [line.split(":")[0] for line in warnings.splitlines()]
    assert named == ["Skipped 6.md", "Skipped gone.md", "Skipped bigger.md"]


def test_a_repository_reaches_only_its_own_files(local):
    private = local.put(local.home / "private.md", "Secret")
    local.put("../.git/config", "Secret token")
    local.put("../common.md", f"@{private}\nShared")
    local.link("link.md", private)
    local.link("AGENTS.md", private)
    local.put("CLAUDE.local.md", "@../common.md @~/private.md @link.md @../.git/config\nTop")
    texts, warnings = given(local)
    assert texts == ["Top", "Shared"]
    for name in ("AGENTS.md", "link.md", private):
        assert f"Skipped {name}: it leads outside the repository" in warnings


def test_the_user_reaches_anywhere_but_lends_that_to_no_repository(local):
    private = local.put(local.home / "private.md", "Secret")
    local.put(local.home / "notes.md", "Notes")
    local.put("theirs.md", "@~/private.md\nTheirs")
    local.link("link.md", private)
    own = f"@~/notes.md @{local.folder}/theirs.md @{local.folder}/link.md\nMine"
    local.link(local.home / ".claude/CLAUDE.md", local.put(local.home / "dotfiles/c.md", own))
    assert given(local)[0] == ["Mine", "Notes", "Theirs"]


def test_a_home_folder_in_git_is_not_the_project_s(local):
    local.put("../.git/HEAD")
    local.put("../private.md", "Secret")
    local.put("../CLAUDE.md", "Home")
    local.put("CLAUDE.md", "@../private.md\nTop")
    assert given(local.restarted(HOME=str(local.folder.parent)))[0] == ["Home", "Top"]
