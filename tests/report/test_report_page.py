"""What the page holds, and where it may be written."""

import json
import os

import pytest
from bs4 import BeautifulSoup
from report_samples import Sample, call, hostile, image, long_run, text, thinking

from minikit.host.transcript.writer import Transcript
from minikit.report.page import write_report
from typedefs import Message, SetupError, Usage


@pytest.fixture
def sample(tmp_path):
    sample = Sample(tmp_path)
    sample.prompt("Mend the parser")
    return sample


def page_of(sample, **settings):
    return BeautifulSoup(sample.export(**settings).read_text(), "html.parser")


def texts(page, selector):
    return [" ".join(element.text.split()) for element in page.select(selector)]


def totals(page):
    return dict(zip(texts(page, ".totals dt"), texts(page, ".totals b"), strict=True))


def test_it_shows_each_part_of_a_conversation(sample):
    sample.prompt("A hook's reminder", isMeta=True)
    sample.line("attachment", attachment={"type": "date"}, rendered=[{"content": "Set-up"}])
    edit = call("e", "Edit", file_path="a.py", old_string="x\nold", new_string="x\nnew")
    sample.reply(thinking("Hmm"), "A **fix**", edit, call("w", "Write"), call("r", "Read"))
    hunk = {"newStart": 40, "lines": ["-was", "+is"]}
    sample.result("w", "Written", toolUseResult={"structuredPatch": [hunk]})
    sample.result("r", [text("\x1b[1mA picture\x1b[0m"), image()])
    sample.result("e", "No match", is_error=True)
    sample.compact("What went before")
    sample.reply("Overloaded", model="<synthetic>", isApiErrorMessage=True)
    page = page_of(sample)
    assert texts(page, "h1, .prompt .prose") == ["Mend the parser"] * 2
    assert texts(page, ".note .code") == ["A hook's reminder"]
    assert texts(page, ".thinking .prose, .markdown strong") == ["Hmm", "fix"]
    assert texts(page, ".removed, .added, .hunk") == ["@@ line 40", "-was", "+is"]
    assert texts(page, ".failed .arguments dd") == ["x old", "x new"]
    assert texts(page, ".result") == ["No match", "Written", "A picture"]
    assert texts(page, ".failed > header code") == ["a.py"]
    assert page.select_one(".result img")["src"].startswith("data:image/png;base64,iVBOR")
    assert texts(page, ".compaction .code, .error .prose") == ["What went before", "Overloaded"]


@pytest.mark.parametrize("output", ["\n".join(map(str, range(500))), "word" * 5000], ids="ab")
def test_long_output_folds_and_none_is_lost(sample, output):
    sample.reply(call("a", "Bash"))
    sample.result("a", output)
    page = page_of(sample)
    [head], [rest] = page.select(".result > .code"), page.select(".result > details > .code")
    assert len(head.text) <= 1000
    assert output in (head.text + rest.text, f"{head.text}\n{rest.text}")


def test_a_diff_folds_when_its_lines_are_many_or_long(sample):
    many, long = "line\n" * 30, f"short\n{'x' * 5000}"
    sample.reply(*(call(new[:4], "Write", file_path="f", content=new) for new in (many, long)))
    for new in (many, long):
        sample.result(new[:4], "Created", toolUseResult={"type": "create", "content": new})
    assert texts(page_of(sample), ".diff summary") == ["6 more lines", "1 more line"]


def test_totals_count_subagents_and_asides_once_while_the_writer_holds_its_lock(sample):
    sample.reply("Delegating", call("a", "Task"))
    sample.subagent("1", "a").reply("Found", "it")
    sample.result("a", "Found it")
    writer = Transcript(sample.path, sample.path.parent)
    writer.resume()
    writer.add_aside("digest", Message("assistant", [text("Gist")], "priced", Usage(50, 5)))
    before = sample.path.read_bytes()
    page = page_of(sample)
    writer.close()
    assert sample.path.read_bytes() == before
    assert totals(page).items() >= {"Steps": "1", "Tokens in": "250", "Cost": "$0.5000"}.items()
    assert texts(page, "#step-1 .subagent .markdown") == ["Found", "it"]
    assert texts(page, ".asides .markdown") == ["Gist"]
    assert [bar["title"] for bar in page.select(".bars a")] == [
        "Step 1: input 100, output 10, sub-agents 110",
        "Step 1: model $0.2000, sub-agents $0.2000",
        "Step 1: model 1.0 s",
    ]


def test_an_unknown_price_is_never_shown_as_free(sample):
    sample.reply("One", model="unheard-of")
    page = page_of(sample)
    assert totals(page)["Cost"] == "unknown"
    assert "$" not in page.body.text
    sample.reply("Two")
    assert totals(page_of(sample))["Cost"] == "$0.2000 + unknown"


def test_a_crowded_chart_keeps_its_spikes(tmp_path):
    bars = page_of(long_run(tmp_path, 102)).select("figure:first-child .bars a")
    assert len(bars) == 51
    assert bars[38]["href"] == "#step-77"


def test_hostile_text_stays_text(tmp_path):
    url = "http://127.0.0.1:9"
    page = page_of(hostile(tmp_path, url))
    assert page.select("script, iframe, svg, img, body :is(style, link, meta)") == []
    assert [name for tag in page.find_all() for name in tag.attrs if name.startswith("on")] == []
    links = {link["href"] for link in page.select("a") if not link["href"].startswith("#")}
    assert links == {f"{url}/markdown", f"{url}/reference"}
    assert "<script>window.ran = 1</script>" in page.select_one(".markdown").text
    assert "{{ 7 * 191 }}" in page.select_one(".markdown").text


def test_keys_reach_neither_the_page_nor_the_records(sample):
    key, own = "sk-dummy-0123456789-SECRET", 'own"dummy<0123456789-SECRET'
    sample.reply(key.replace("-", "\\-"))
    sample.prompt("More")
    sample.reply(thinking(own), call("a", "Bash", command=f"{'x' * 135} {key}", **{key: own}))
    sample.subagent("1", "a", description=own).reply(key)
    sample.result("a", f"{'x' * 990}{key}{'x' * 990} none")  # a fold would cut it in two
    settings = {
        "environ": {"OPENAI_API_KEY": f"{key}\n", "MINE": own, "GROQ_API_KEY": "none"},
        "tables": {"priced": {"api_key_env": "MINE"}},
    }
    for written in sample.export(**settings).read_text(), json.dumps(sample.records(**settings)[1]):
        assert "dummy" not in written
        assert "SECRET" not in written
        assert "x none" in written


def test_damage_is_named_and_the_rest_is_shown(sample):
    sample.reply("Still here")
    sample.subagent("1", "").path.write_text("not a transcript\n")
    child = sample.subagent("2", "")
    child.reply("Counted")
    child.path.with_suffix(".meta.json").write_text("[]")
    with sample.path.open("a") as file:
        file.write('{"type":"assistant","mess')
    page = page_of(sample)
    torn, unreadable, meta = texts(page, ".warnings li")
    assert "skipped a damaged line" in torn
    assert "agent-1.jsonl" in unreadable
    assert "agent-2.meta.json" in meta
    assert texts(page, ".markdown") == ["Still here", "Counted"]


def test_an_empty_transcript(tmp_path):
    assert texts(page_of(Sample(tmp_path)), "main") == ["This transcript has no messages."]


def test_it_refuses_targets_that_would_lose_data(sample, tmp_path):
    before = sample.path.read_bytes()
    (tmp_path / "soft.html").symlink_to(sample.path)
    (tmp_path / "hard.html").hardlink_to(sample.path)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "profile").write_text("mine")
    (tmp_path / "planted.html").symlink_to(tmp_path / "profile")
    causes = {
        tmp_path / "planted.html": "is not a plain file",
        sample.path: "is the transcript itself",
        tmp_path / "soft.html": "is the transcript itself",
        tmp_path / "hard.html": "is the transcript itself",
        sample.subagent("1", "").path: "is named like a transcript",
        tmp_path / "pipe": "is not a plain file",
        tmp_path: "is not a plain file",
        sample.path / "under-a-file.html": "Cannot write",
    }
    for target, cause in causes.items():
        with pytest.raises(SetupError, match=f"{cause}.* Name an"):
            write_report(sample.path, target, sample.settings())
    assert sample.path.read_bytes() == before


def test_a_missing_transcript_makes_no_file(tmp_path):
    sample = Sample(tmp_path)
    sample.path.unlink()
    with pytest.raises(SetupError, match="There is no transcript"):
        sample.export()
    assert list(tmp_path.iterdir()) == []
