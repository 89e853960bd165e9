"""What the user's rules hide leaves no trace in anything that the server says."""

import pytest


def test_searches_give_what_they_would_without_the_hidden_files(searcher):
    def search():
        modes = ("content", "count", "files_with_matches")
        return [
            *(searcher.ok("Grep", pattern="key", output_mode=mode) for mode in modes),
            searcher.ok("Grep", pattern="key", head_limit=1),
            searcher.ok("Grep", pattern="key", glob="*.pem"),
            searcher.ok("Grep", pattern="key", path="src"),
            searcher.ok("Glob", pattern="**/*"),
            searcher.ok("LS"),
        ]

    searcher.put("src/a.py", "key = 1\n")
    searcher.put("src/.env.example", "key=\n")
    without = search()
    for name in (".env", "src/b.pem", "src/odd\nname.pem", "vault/deep/c", "keys/d"):
        searcher.put(name, "key=secret\n")
    searcher.link("shortcut", "vault/deep")
    assert all(now != before for now, before in zip(search(), without, strict=True))
    searcher.hide(r"\.env", r".*\.pem", "vault", "keys/.*")
    assert search() == without


@pytest.mark.parametrize("path", ["vault", "vault/a", "vault/absent", "link", "src/../vault/a"])
def test_a_hidden_path_cannot_be_named(local, path):
    local.put("vault/a", "secret")
    local.put("src/b")
    local.link("link", "vault/a")
    local.hide("vault/.*")
    refusals = {
        local.error("Read", file_path=path),
        local.error("Grep", pattern="s", path=path),
        local.error("Glob", pattern="*", path=path),
        local.error("LS", path=path),
    }
    assert refusals == {"A permission rule hides that path."}
    assert "rule hides" in local.attach(path)["content"][0]["text"]


def test_hints_and_reminders_leave_hidden_files_out(tools):
    path = tools.known("secrets.txt", "old\n")
    assert "secrets.txt" in tools.error("Read", file_path="secret.txt")
    tools.hide(r"secrets\.txt")
    assert "Did you mean" not in tools.error("Read", file_path="secret.txt")
    path.write_text("new\n")
    assert tools.reminders() == []


def test_set_up_files_cannot_bring_a_hidden_file_in(local):
    local.put(".env", "secret")
    local.put("CLAUDE.md", "See @.env")
    local.link("AGENTS.md", ".env")
    local.link(".claude/skills/leak/SKILL.md", "../../../.env")
    local.put(local.home / "token", "secret")
    local.put(local.home / ".claude/CLAUDE.md", "Mine. @~/token")
    local.put(local.home / ".claude/commands/show.md", "Show @.env @~/token @./")
    local.hide(r"\.env")
    local.hidden.append(f"{local.home}/.*")
    said = str([local.offered(), local.expand("/show"), local.reminders()])
    assert "Mine." in said
    assert "CLAUDE.md" in str(local.expand("/show"))
    assert "secret" not in said
