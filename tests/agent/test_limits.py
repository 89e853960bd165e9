"""Limits for a run, and a model that goes round in circles."""

import itertools
import threading

import pytest

from harness import task
from scripted import Call, Say


def endless(model, **options):
    numbers = itertools.count()
    model.fallback = lambda seen: Say(Call("Bash", command=f"echo {next(numbers)}"), **options)


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--max-turns", 3), ("--max-input-tokens", 2500), ("--max-budget-usd", 0.03)],
)
def test_a_limit_stops_the_run_and_a_resume_goes_on(cli, model, flag, value):
    endless(model, usage={"input_tokens": 1000, "output_tokens": 1000})  # $0.012 a reply
    done = cli.run("-p", "go", flag, value, code=3)
    assert (done.stdout, len(model.requests)) == ("", 3)
    assert f"{flag} {value}" in done.stderr
    model.script("Done.")
    assert cli.turn(resume=cli.transcripts[0]).text == "Done."
    assert cli.results == ["0", "1", "2"]


def test_subagents_draw_on_the_same_budget(cli, model):
    model.script(Say(task("a"), task("b")))
    endless(model, usage={"input_tokens": 10, "output_tokens": 1})
    outcome = cli.turn("go", max_turns=6)
    assert (outcome.status, len(model.requests)) == ("limit", 6)
    assert outcome.usage.input_tokens > 50


@pytest.mark.parametrize(
    "step", [Call("Bash", command="sleep 600"), Say("x", pause=threading.Event())]
)
def test_max_seconds_breaks_off_a_command_or_a_stream(cli, model, step):
    model.script(step)
    outcome = cli.turn("go", max_seconds=0.5)
    assert outcome.status == "limit" and "--max-seconds 0.5" in outcome.text


def test_a_money_limit_needs_a_price(cli, model):
    assert "needs a price for mine" in cli.fails(
        "-p", "go", "--model", "mine", "--max-budget-usd", 1
    )
    cli.configure('[models."mine"]\ninput_price = 1000\noutput_price = 0')
    endless(model, usage={"input_tokens": 600, "output_tokens": 1})
    outcome = cli.turn("go", model="mine", max_budget_usd=1)
    assert (outcome.status, outcome.cost_usd) == ("limit", pytest.approx(1.2))


@pytest.mark.parametrize(
    "step",
    [
        Call("Bash", command="echo same"),
        Say(Call("Write").with_arguments('{"file_path": "a", "content": "cut'), stop="max_tokens"),
    ],
)
def test_a_repeated_call_earns_a_warning_and_then_stops_the_run(cli, model, step):
    model.fallback = lambda seen: step
    cli.run("-p", "go", code=3)
    warned = [any("same call three times" in text for text in s.texts) for s in model.requests]
    assert warned == [False, False, False, True, True]
    assert not (cli.project / "a").exists()
    model.script("Done.")
    assert cli.run("-c").stdout == "Done.\n"


def test_the_same_call_with_new_results_is_progress(cli, model):
    model.script(*[Call("Bash", command="echo x >> log; wc -l < log")] * 7, "Done.")
    assert cli.turn("go").status == "done"
    assert cli.last.words == ["go"]
