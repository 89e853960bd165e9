"""Flags, variables, config.toml and --env-file."""

import pwd

import pytest

from harness import KEY, MODELS
from minikit.config.settings import load_settings
from scripted import Call

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--modle", "x"], "Did you mean --model?"),
        (["fix it"], '-p "TEXT"'),
        (["--model"], "expected one argument"),
        (["--effort", "huge"], "--effort takes one of"),
        (["--permission-mode", "yolo"], "bypassPermissions"),
        (["--env-file", "absent.env"], "absent.env"),
        (["--mcp", "no-such-program --flag"], "'no-such-program' was not found"),
        (["--mcp", "'unclosed"], "closing quotation"),
        (["--mcp", " "], "--mcp takes"),
        (["--base-url", "nonsense"], "base URL is not valid"),
        (["--resume", "12345"], "No conversation has the id"),
        (["-c"], "no conversation to continue"),
        (["-c", "--resume", "x"], "not allowed with"),
        (["-p", '[{"type":"text"}]'], 'text needs "text"'),
        (["-p", '[{"type":"tool_result","tool_use_id":"x"}]'], "awaits a result"),
        (["-p", '[{"type":"text","text":" "}]'], "Nothing to do"),
        (["--resume", "x" * 300], "No conversation"),
        (["--env-file", "~nobody-at-all/e"], "Cannot read"),
        (["--allowedTools", "Bash(ls"], "is not a rule"),
        (["--add-dir", "nowhere"], "is not a folder"),
        (["-p", " "], "Nothing to do"),
    ],
)
def test_bad_flags_get_one_clear_line(cli, args, words):
    assert words in cli.fails("-p", "hi", *args)
    assert cli.transcripts == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('model\u00a0= "a"\n', "There is a no-break space"),
        ('model = "a"\u00a0\n', "There is a no-break space"),
        ("model = \u201ca\u201d\n", "There is a left double quotation mark"),
        ('model = "a"\neffort = high\n', "config.toml:2: this is not valid TOML"),
        ('\nmodle = "a"\n', "config.toml:2: there is no setting named modle. Did you mean model?"),
        ("model = 3\n", "config.toml:1: model takes text"),
        ('[models."a"]\ntimeout = -1\n', "config.toml:2: timeout takes a number above 0"),
        ("[models.gpt-4.1]\ntimeout = 1\n", "with the quotes"),
        ('effort = "hihg"', "not 'hihg'. Did you mean high?"),
        ("max_turns = true", "max_turns takes a whole number above 0, not True"),
        ('mcp = ["https://me:hunter2@127.0.0.1", 1]', "mcp takes texts that are not empty."),
        ("[models.a]\ntimeout = 1\n[models.b]\n# timeout = 1\ntimeout = inf", "config.toml:5: "),
        ("models = 1\n", "a table of its own"),
    ],
)
def test_a_bad_config_is_named_with_its_line(cli, text, words):
    cli.configure(text)
    assert words in cli.fails("-p", "hi")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"permissions": {\n"deny": "Bash"}}', ":2: permissions.deny must be a list"),
        ('{"permissions": {"defaultMode": "plna"}}', "Did you mean plan?"),
        ('{"env": "TOKEN=hunter2"}', ":1: env must be an object"),
        ('{"env": {"TOKEN=hunter2": ""}}', "'TOKEN=...' in env"),
    ],
)
def test_a_fault_in_claude_codes_file_is_named_without_secrets(cli, text, words):
    cli.write(".claude/settings.json", text)
    message = cli.fails("-p", "hi")
    assert words in message and "hunter2" not in message


def test_folders_denied_in_each_place_add_up(cli):
    cli.configure('deny_read = ["a"]')
    environ = cli.env | {"MINI_AGENT_DENY_READ": "b"}
    assert load_settings(cli.project, environ, {"deny_read": ["c"]}).deny_read == ("a", "b", "c")


def test_a_tilde_in_a_path_is_the_home_of_the_agent(cli):
    settings = load_settings(cli.project, cli.env, {})
    assert settings.path("~/notes") == cli.home / "notes"
    assert str(settings.path("~root/notes")) == pwd.getpwnam("root").pw_dir + "/notes"


def test_flags_beat_variables_which_beat_the_config(cli, model):
    model.fallback = lambda seen: "ok"
    cli.configure('model = "from-config"')
    cli.env["MINI_AGENT_MODEL"] = "from-variable"
    cli.run("-p", "hi", "--model", "from-flag")
    cli.run("-p", "hi")
    del cli.env["MINI_AGENT_MODEL"]
    cli.run("-p", "hi")
    assert [seen.model for seen in model.requests] == ["from-flag", "from-variable", "from-config"]


def test_a_model_table_gives_address_key_and_sampling(cli, model):
    del cli.env["MINI_AGENT_BASE_URL"]
    cli.env["LAB_TOKEN"] = "lab-token-0123456789"
    cli.configure(
        f'[models."lab-7b"]\nbase_url = "{model.url}"\n'
        'api_key_env = "LAB_TOKEN"\ntemperature = 0.25'
    )
    model.script(Call("Bash", command="echo [$LAB_TOKEN]"), "ok")
    cli.run("-p", "hi", "--model", "lab-7b")
    assert cli.last.headers["authorization"] == "Bearer lab-token-0123456789"
    assert cli.last.body["temperature"] == 0.25
    assert cli.results == ["[]"]


@pytest.mark.parametrize(("provider", "api"), [("ANTHROPIC", "anthropic"), ("OPENAI", "responses")])
def test_the_key_in_an_env_file_picks_the_model(cli, model, provider, api):
    cli.env = {name: cli.env[name] for name in ("HOME", "PATH")}
    cli.write(".env", f"{provider}_API_KEY={KEY}\nexport {provider}_BASE_URL='{model.url}'\n")
    assert "No model" in cli.fails("-p", "hi")
    model.script("ok")
    cli.run("-p", "hi", "--env-file", ".env", "--effort", "high")
    default = "claude-sonnet-5-6" if api == "anthropic" else MODELS[api]
    assert (cli.last.api, cli.last.model) == (api, default)
    assert (cli.last.body.get("output_config") or cli.last.body["reasoning"])["effort"] == "high"


def test_the_system_prompt_can_be_replaced_and_extended(cli, model):
    model.fallback = lambda seen: "ok"
    cli.run("-p", "hi", "--append-system-prompt", "Be brief.")
    assert str(cli.project) in cli.last.system and cli.last.system.endswith("\n\nBe brief.")
    cli.run("-p", "hi", "--system-prompt", "You are a poet.", "--append-system-prompt", "Rhyme.")
    assert cli.last.system == "You are a poet.\n\nRhyme."
