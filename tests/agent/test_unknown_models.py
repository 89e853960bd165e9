"""A model's name that is unknown never moves data to another provider."""

import pytest

from harness import leave, task
from scripted import ScriptedModel


@pytest.fixture
def other(cli, model):
    """A conversation with Claude, and OpenAI's variables naming a second server."""
    with ScriptedModel() as server:
        server.fallback = model.fallback = lambda seen: "ok"
        cli.env["ANTHROPIC_BASE_URL"] = cli.env.pop("MINI_AGENT_BASE_URL")
        cli.env["OPENAI_BASE_URL"] = server.url
        yield server


def write_command(cli, name):
    cli.write(".claude/commands/look.md", f"---\nmodel: {name}\n---\nLook.")


@pytest.mark.parametrize("name", ["fable", "some-maker/some-model"])
def test_an_agent_stays_on_the_conversations_model(cli, model, other, name):
    cli.write(".claude/agents/a.md", f"---\nname: a\ndescription: A\nmodel: {name}\n---\nAudit.")
    model.script(task("check", "a"), "Clean.", "ok")
    cli.turn("go")
    assert other.requests == []
    assert [request.model for request in model.requests] == ["claude-sonnet-5-5"] * 3
    [notice] = cli.notices
    assert f"in place of {name}" in notice and f"openai/{name}" in notice


def test_a_command_stays_on_the_conversations_model(cli, other):
    write_command(cli, "fable")
    cli.turn("/look")
    assert other.requests == [] and cli.last.model == "claude-sonnet-5-5"


def test_a_digest_model_is_refused_with_the_cure(cli, other):
    assert "openai/fable" in cli.fails("-p", "go", "--digest-model", "fable")
    assert other.requests == []


def test_a_change_of_model_is_refused_with_the_cure(cli, other):
    child = cli.terminal()
    child.expect("> ")
    child.send("/model fable\r")
    child.expect("openai/fable")
    child.expect("> ")
    child.send("go\r")
    child.expect("ok")
    child.expect("> ")
    assert leave(child) == 0
    assert cli.last.model == "claude-sonnet-5-5"
    assert other.requests == []


def test_the_conversations_base_url_beats_another_providers_variable(cli, model, other):
    write_command(cli, "small")
    cli.turn("/look", base_url=model.url)
    assert other.requests == [] and cli.last.model == "small"


def test_a_server_of_ones_own_is_asked_for_its_other_models(cli, other):
    write_command(cli, "small")
    cli.turn("/look", model="large")
    assert [request.model for request in other.requests] == ["small"]


@pytest.mark.parametrize("name", ["openai/fable", "gpt-4.1", "with-table"])
def test_a_provider_that_was_chosen_is_used(cli, model, other, name):
    cli.configure(f'[models."with-table"]\nbase_url = "{other.url}"')
    write_command(cli, name)
    cli.turn("/look")
    assert len(other.requests) == 1 and model.requests == []
