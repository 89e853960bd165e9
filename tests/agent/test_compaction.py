"""Long work inside a small window."""

import itertools

import pytest

from harness import lines_of, task, todos
from scripted import Call, Fault, Say
from typedefs import Compacted

REQUEST = "Count the sheep, and  keep   this spacing."


def is_summary_request(seen):
    return "handover" in seen.system


def work(model, steps, size, summary="SUMMARY"):
    """A model that runs `steps` commands, each printing `size` bytes, and summarises if asked."""
    numbers = itertools.count()

    def reply(seen):
        if is_summary_request(seen):
            return summary
        number = next(numbers)
        command = f"echo step {number}; head -c {size} /dev/zero | tr '\\0' x"
        return Call("Bash", command=command) if number < steps else "Done."

    model.fallback = reply


def kinds(cli):
    return [event.kind for event in cli.events if isinstance(event, Compacted)]


@pytest.mark.slow
def test_300_steps_inside_a_24k_window(cli, model):
    model.window = 24_000
    cli.write("AGENTS.md", "Never shear on Sundays.")
    model.script(todos("Count the lambs too"))
    work(model, 300, 2000)
    assert cli.turn(REQUEST, context_window=24_000).text == "Done."
    assert kinds(cli)[0] == "output" and kinds(cli).count("summary") >= 2
    assert max(seen.size for seen in model.requests) / 4 < 24_000
    for words in (REQUEST, "Never shear on Sundays.", "Count the lambs too", "SUMMARY"):
        assert sum(words in text for text in cli.last.texts) == 1

    before = cli.last.body["messages"]
    model.script("ok")
    cli.turn("more", resume=cli.transcripts[0], context_window=1_000_000)
    assert str(cli.last.body["messages"][:-4]) == str(before[:-2]).replace(CACHE_MARK, "")
    assert "step 0" in cli.transcripts[0].read_text()


CACHE_MARK = ", 'cache_control': {'type': 'ephemeral'}"


@pytest.mark.parametrize("api", ["anthropic", "chat", "responses"])
def test_a_provider_that_says_it_is_full_is_believed(cli, model, api):
    cli.use(api)
    model.window = 8_000
    work(model, 12, 6000)
    assert cli.turn(REQUEST).text == "Done."
    assert kinds(cli) and REQUEST in cli.last.texts


def test_one_result_larger_than_the_window_does_not_end_the_conversation(cli, model):
    model.window = 8_000
    work(model, 1, 29_000)
    assert cli.turn(REQUEST, context_window=8_000).text == "Done."
    assert "step 0" in cli.results[0] and "Ask for less" in cli.results[0]
    assert kinds(cli) == []


def test_a_prompt_that_cannot_fit_is_refused_and_the_next_one_works(cli, model):
    model.window = 8_000
    work(model, 0, 0)
    outcome = cli.turn("baa " * 20_000, context_window=8_000)
    assert outcome.status == "failed" and "shorter prompt" in outcome.text
    assert len(model.requests) == 1
    assert cli.turn("never mind", resume=cli.transcripts[0], context_window=8_000).text == "Done."


def test_a_subagent_compacts_too(cli, model):
    model.window = 17_000  # a smaller one has no Task tool
    model.script(task("Count the goats."))
    work(model, 120, 400)
    assert cli.turn("go", context_window=17_000).text == "Done."
    subagents_last = model.requests[-2]
    assert "SUMMARY" in subagents_last.texts[0] and subagents_last.texts[-1] == "Count the goats."


@pytest.mark.parametrize("bad", [Say(" "), Fault(400, "no"), Say("Half a su", stop="max_tokens")])
def test_a_failed_summary_replaces_nothing(cli, model, bad):
    model.script("First answer.", bad, "Second answer.")
    done = cli.run("--interactive", stdin="first\n/compact\nsecond\n")
    assert "nothing was replaced" in done.stdout
    assert cli.last.words == ["first", "second"]
    assert all(line.get("subtype") != "compact_boundary" for line in lines_of(cli.transcripts[0]))


def test_compact_takes_a_focus_and_the_mode_and_list_outlive_it_and_a_resume(cli, model):
    model.script(todos("Mend the gate"), "A done.", "B begun.", "NOTE 1", "NOTE 2", "ok", "NOTE 3")
    lines = ["task A", "/plan true", "task B", "/compact the fence", "/compact"]
    cli.run("--interactive", stdin="\n".join(lines))
    assert "the fence" in model.requests[3].system and "task A" in model.requests[3].texts[0]
    assert "NOTE 1" in model.requests[4].texts[0]
    model.script("ok")
    cli.run("-c", "--interactive", stdin="go on\n/compact\nagain\n")
    texts = " ".join(cli.last.texts)
    assert "NOTE 3" in texts and "Mend the gate" in texts and "plan mode" in texts.lower()
    assert "task A" not in texts and "NOTE 2" not in texts
    assert "task B" in model.requests[5].texts


def test_an_approved_plan_and_the_words_before_it_carry_over(cli, model):
    plan = "\n".join(f"Step {number}: shear sheep number {number}." for number in range(100))
    model.script(Call("ExitPlanMode", plan="Shear all."), Call("ExitPlanMode", plan=plan), "Begun.")
    model.script("NOTE", "ok")
    cli.run("--interactive", stdin="go\nnever the lambs\ny\n/compact\ngo on\n")
    assert plan in " ".join(cli.last.texts) and "never the lambs" in " ".join(cli.last.texts)


def test_instructions_that_fill_the_window_are_named_and_replace_nothing(cli, model):
    model.window = 8_000
    cli.write("AGENTS.md", "Shear gently. " * 4000)
    work(model, 0, 0)
    cli.turn("one", context_window=8_000)
    outcome = cli.turn("two", resume=cli.transcripts[0], context_window=8_000)
    assert outcome.status == "failed" and "AGENTS.md" in outcome.text
    assert "compact_boundary" not in cli.transcripts[0].read_text()
