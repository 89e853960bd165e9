"""Edits to unread files, and edits that break a file's syntax."""

import pytest


def test_text_that_occurs_once_is_edited_unread(tools):
    path = tools.put("a", "1\n2\nold\n4\n4\n")
    change = {"file_path": "a", "old_string": "old", "new_string": "new"}
    (preview,) = tools.preview("Edit", **change)
    assert tools.ok("Edit", **change).endswith(preview)
    assert path.read_text() == "1\n2\nnew\n4\n4\n"
    assert "2 places" in tools.error("Edit", file_path="a", old_string="4", new_string="5")
    assert "has not been read" in tools.error("Write", file_path="a", content="")


def test_a_hidden_or_changed_file_is_not(local):
    local.put("secret", "old")
    local.hide("secret")
    local.known("a", "old").write_text("old and more")
    for name, reason in (("secret", "hides"), ("a", "has changed")):
        change = {"file_path": name, "old_string": "old", "new_string": "new"}
        assert local.preview("Edit", **change) == []
        assert reason in local.error("Edit", **change)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("a.py", "a = '\\d'\nb = 2\n", "a = 1\nb = (\n"),
        ("a.json", '{\n"a": 1}', '{\n"a": }'),
        ("a.toml", "a = 1\nb = 2\n", "a = 1\nb = ["),
        ("a.yml", "a: !Ref b\n---\nb: 2\n", "a: 1\nb: c: d\n"),
    ],
)
def test_a_file_that_stops_parsing_is_reported_with_the_line(local, name, good, bad):
    local.known(name, good)
    assert "at line 2" in local.ok("Write", file_path=name, content=bad)
    assert "Warning" not in local.ok("Write", file_path=name, content=f"{bad} ")
    assert "Warning" not in local.ok("Write", file_path=name, content=good)
    assert "no longer parses" in local.ok("Edit", file_path=name, old_string=good, new_string=bad)
