"""The HTML that the server makes for the page."""

import pytest

from minikit.fronts.web import render

HOSTILE = "<img src=x onerror=alert(1)><script>alert(1)</script>"


@pytest.mark.parametrize("kind", ["markdown", "diff", "command", "text"])
@pytest.mark.parametrize("language", ["", "html", "raw", '"><img src=x>'])
def test_hostile_text_is_escaped(kind, language):
    html = render.rendered(f"{HOSTILE}\n```{language}\n{HOSTILE}\n```", kind)
    assert "<img" not in html and "<script" not in html


def test_code_is_highlighted_and_tables_need_no_inline_style():
    html = render.markdown("```python\ndef f(): ...\n```\n\n| a |\n|--:|\n| 1 |")
    assert '<span class="t-k">def</span>' in html
    assert '<td class="right">' in html and "style=" not in html


def test_a_long_diff_is_folded_under_a_call_and_whole_in_a_question():
    diff = "@@ -0,0 +1,99 @@\n" + "+line\n" * 99
    assert "76 more lines" in render.folded_diff(diff)
    assert "<details" not in render.rendered(diff, "diff")
