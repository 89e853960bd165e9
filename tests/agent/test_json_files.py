"""JSON as people write it: with comments and trailing commas."""

import pytest

from minikit.common.files import parse_json
from typedefs import SetupError


def test_comments_and_trailing_commas_are_dropped_but_not_from_strings():
    text = '// "one\n{"a": ["http://b/*", "\\"//,]", /* ] */ ], "c": 1, // two */\n}'
    assert parse_json(text, "file") == {"a": ["http://b/*", '"//,]'], "c": 1}


@pytest.mark.parametrize("fault", ["1/**/2", "'b'", '"open', "1 /* open", "[1,,]"])
def test_a_fault_after_a_comment_keeps_its_line(fault):
    with pytest.raises(SetupError, match="file:3: this is not valid JSON"):
        parse_json(f'/* one\ntwo */\n{{"a": {fault}}}', "file")


def test_a_large_file_may_have_comments():
    text = '{"deny": [' + '"Read(secret)", // why\n' * 200_000 + "]}"
    assert len(parse_json(text, "file")["deny"]) == 200_000
