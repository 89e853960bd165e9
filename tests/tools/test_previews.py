"""The preview, the result's diff and the change on disk agree."""

import pytest

from minikit.common import diffs

LOOSE = {"old_string": 'say "café"', "new_string": 'say "café" twice'}


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    ("name", "arguments"), [("Edit", LOOSE), ("MultiEdit", {"edits": [LOOSE]})]
)
def test_a_loose_match_is_previewed_as_it_is_made(tools, codec, name, arguments):
    before = "1\r\n2\r\n3\r\nsay “café”\r\n5\r\n6\r\n7\r\n".encode(codec)
    path = tools.known("a", before)
    (preview,) = tools.preview(name, file_path="a", **arguments)
    assert path.read_bytes() == before
    assert tools.call(name, file_path="a", **arguments).diff == preview
    made = path.read_bytes().decode(codec).split("\r\n")[3]
    assert preview == f"@@ -2,5 +2,5 @@\n 2\n 3\n-say “café”\n+{made}\n 5\n 6"


def test_a_new_file_is_previewed_and_not_made(tools):
    diff = "@@ -0,0 +1,2 @@\n+one\n+two\n\\ No newline at end of file"
    assert tools.preview("Write", file_path="a/b", content="one\ntwo") == [diff]
    assert not (tools.folder / "a").exists()
    assert tools.call("Write", file_path="a/b", content="one\ntwo").diff == diff


def test_a_call_that_would_fail_has_no_preview(tools):
    path = tools.put("a", "one")
    assert tools.preview("Write", file_path="a", content="unread") == []
    tools.ok("Read", file_path="a")
    assert tools.preview("Edit", file_path="a", old_string="absent", new_string="") == []
    assert tools.preview("Edit", file_path="a") == []
    path.chmod(0o444)
    assert tools.preview("Write", file_path="a", content="read-only") == []


def test_a_long_diff_says_that_it_is_cut(local):
    diff = local.call("Write", file_path="a", content="line\n" * diffs.MAX_CHARS).diff
    assert len(diff) < diffs.MAX_CHARS + 100
    assert diff.split("\n")[-1].startswith("[The diff is cut here")
