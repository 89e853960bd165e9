"""How each agent is started. Ours keeps its gate and sandbox; the peers skip approval."""

import json
import sys
from pathlib import Path

from job import KEY, Contender

MODULES = Path(__file__).parent / "node_modules"
BIN = Path(sys.executable).parent
MODEL = "claude-sonnet-5-5"


def anthropic(url):
    return {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": url}


def mini_agent(*flags, **variables):
    def set_up(home, url):
        return [BIN / "mini-agent", "-p", "go", *flags], anthropic(url) | variables

    return Contender("mini-agent", set_up)


def claude_code(home, url):
    [program] = MODULES.glob("@anthropic-ai/claude-code-linux-*[0-9]/claude")
    variables = anthropic(url) | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return [program, "-p", "go", "--model", MODEL, "--allowedTools", "Bash"], variables


def codex(home, url):
    [program] = MODULES.glob("@openai/codex-linux-*/vendor/*/bin/codex")
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex/config.toml").write_text(
        'model = "scripted"\nmodel_provider = "local"\n[model_providers.local]\n'
        f'name = "local"\nbase_url = "{url}/v1"\nwire_api = "responses"\n'
    )
    return [program, "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "go"], {}


def pi(home, url):
    provider = {
        "baseUrl": url,
        "api": "anthropic-messages",
        "apiKey": KEY,
        "models": [{"id": MODEL}],
    }
    (home / ".pi/agent").mkdir(parents=True, exist_ok=True)
    (home / ".pi/agent/models.json").write_text(json.dumps({"providers": {"local": provider}}))
    command = [MODULES / ".bin/pi", "--provider", "local", "--model", MODEL, "-p", "go"]
    return command, {"PI_OFFLINE": "1"}


PEERS = [
    Contender("Claude Code", claude_code),
    Contender("Codex", codex, "exec_command", "cmd"),
    Contender("pi", pi, "bash"),
]
