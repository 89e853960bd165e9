"""Credentials in variables and in tools' settings files stay out of the sandbox."""

import tomllib
from xml.etree import ElementTree

import pytest
import yaml

from harness import KEY
from minikit.common.secrets import is_credential, without_secrets
from scripted import Call

TOKEN = "ghp_Zq81LmNo27PxRt45VwYb63CdEf09GhJk"


def test_credentials_are_told_by_the_words_of_a_name_or_by_an_address():
    secret = """GITHUB_TOKEN AWS_SECRET_ACCESS_KEY PGPASSWORD MYSQL_PWD STRIPE_KEY npm_config__auth
        OPENAI_APIKEY DB_PASS GH_PAT SLACK_WEBHOOK_URL OTEL_EXPORTER_OTLP_HEADERS apiKey"""
    harmless = """GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_CONFIG_KEY_0 TOKENIZERS_PARALLELISM PWD PATH
        SSH_AUTH_SOCK KEYTIMEOUT OLDPWD MAX_TOKENS XAUTHORITY PASSWORD_STORE_DIR OAUTH_TOKEN_URL
        PYTHON_KEYRING_BACKEND COMPASS_HOME SSH_ASKPASS_REQUIRE"""
    assert [name for name in secret.split() if not is_credential(name, "abc")] == []
    assert [name for name in harmless.split() if is_credential(name, "abc")] == []
    for value in ("postgres://me:pw@db/app", "redis://:pw@db", f"https://{TOKEN}@example.com"):
        assert is_credential("ADDRESS", value)
    assert is_credential("ADDRESS", "jdbc:postgresql://db/app?user=me&password=pw")
    for value in ("ssh://git@example.com/a", "http://localhost:4873/@scope/a"):
        assert not is_credential("ADDRESS", value)
    assert not is_credential("GOOGLE_APPLICATION_CREDENTIALS", "/home/me/key.json")
    assert is_credential("AWS_SECRET_ACCESS_KEY", "/K7MDENG/bPxRfiCYwJalrXUtnFEMI")


def test_a_sandboxed_command_gets_only_the_credentials_that_are_meant_for_it(cli, model, sandbox):
    cli.env |= {"GITHUB_TOKEN": TOKEN, "DATABASE_URL": "postgres://me:pw@db/app", "PLAIN": "1"}
    cli.env |= {"NPM_TOKEN": "abc", "MINI_AGENT_PASS_ENV": "UNSET_TOKEN"}
    cli.set_up("~/.claude/settings.json", env={"USERS_TOKEN": "abc", "USERS_PLAIN": "1"})
    cli.set_up(env={"PROJECTS_TOKEN": "abc", "GEMINI_API_KEY": KEY})
    model.script(Call("Bash", command="compgen -e"), "ok")
    cli.run("-p", "go", "--trust", "--pass-env", "NPM_TOKEN", "--pass-env", "OPENAI_API_KEY")
    names = set(cli.results[0].split())
    assert {"PLAIN", "USERS_PLAIN", "PROJECTS_TOKEN", "NPM_TOKEN", "OPENAI_API_KEY"} <= names
    assert not {"GITHUB_TOKEN", "DATABASE_URL", "USERS_TOKEN", "GEMINI_API_KEY"} & names


@pytest.mark.bypass
def test_a_command_outside_the_sandbox_keeps_its_variables(cli, model):
    cli.env["GITHUB_TOKEN"] = TOKEN
    model.script(Call("Bash", command="echo ${#GITHUB_TOKEN} ${#OPENAI_API_KEY}"), "ok")
    cli.turn("go")
    assert cli.results == [f"{len(TOKEN)} 0"]


def test_a_failure_that_names_a_withheld_variable_names_the_flag(cli, model, sandbox):
    cli.env |= {"GITHUB_TOKEN": TOKEN, "NPM_TOKEN": "abc"}
    cli.write("deploy.sh", "set -u; echo $GITHUB_TOKEN")
    commands = ["sh deploy.sh", 'test -n "$OPENAI_API_KEY"', "echo NPM_TOKEN", "false"]
    model.script(*(Call("Bash", command=command) for command in commands), "ok")
    told = cli.run("-p", "go").stderr
    by_output, by_command, *others = cli.results
    assert "--pass-env GITHUB_TOKEN" in by_output and "--pass-env GITHUB_TOKEN" in told
    assert "--pass-env OPENAI_API_KEY" in by_command
    assert "--pass-env" not in "".join(others)


def test_git_works_when_its_settings_in_variables_hold_a_password(cli, model, sandbox):
    cli.env |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_VALUE_0": "gh:"}
    cli.env["GIT_CONFIG_KEY_0"] = f"url.https://me:{TOKEN}@example.com/.insteadOf"
    model.script(Call("Bash", command="git config --list | grep ^url"), "ok")
    cli.turn("go")
    assert cli.results == ["url.https://example.com/.insteadof=gh:"]


# Each is a file's text, and what is left of it.
SETTINGS = {
    "npmrc": (
        "@a:registry=https://h/\n//h:8/a/:_authToken=S3\n_auth = S3==\nalways-auth=true\n"
        "; _password=S3\n",
        "@a:registry=https://h/\nalways-auth=true\n; _password=\n",
    ),
    "pip": (
        f"[global]\nindex-url = https://me:S3@x@h/simple\nextra-index-url =\n  http://{TOKEN}@h\n",
        "[global]\nindex-url = https://h/simple\nextra-index-url =\n  http://h\n",
    ),
    "git": (
        '[url "ssh://git@h/"]\n\tinsteadOf = h:\n[github]\n\ttoken = S3\n\tuser = me\n'
        "[http]\n\textraheader = Authorization: Basic S3\n"
        '[credential]\n\thelper = "!f() { echo password=S3; }; f"\n',
        '[url "ssh://git@h/"]\n\tinsteadOf = h:\n[github]\n\tuser = me\n[http]\n'
        '[credential]\n\thelper = "!f() { echo password=; }; f"\n',
    ),
    "gradle": (
        "org.gradle.jvmargs=-Xmx2g -Dssl.storePassword=S3\r\nsigning.key=S3\\\r\n  S3\r\na=b\r\n",
        "org.gradle.jvmargs=-Xmx2g -Dssl.storePassword=\r\na=b\r\n",
    ),
    "yarn": (
        'npmScopes:\n  a:\n    npmAuthToken: >-\n      S3\n    npmAuthIdent: "me:S3"\n    b: c\n',
        "npmScopes:\n  a:\n    b: c\n",
    ),
    "cargo": (
        '[registry]\ntoken = """\nS3\n"""\nglobal-credential-providers = [\n  "cargo:token",\n]\n'
        '[registries]\na = { index = "sparse+https://me:S3@h/", token = "S3" }\n',
        '[registry]\nglobal-credential-providers = [\n  "cargo:token",\n]\n'
        '[registries]\na = { index = "sparse+https://h/", token = "" }\n',
    ),
    "maven": (
        "<settings><server><id>a</id><password>\nS3\n</password><gpg.passphrase><![CDATA[<S3]]>"
        "</gpg.passphrase><httpHeaders><property><value>S3</value></property></httpHeaders>"
        "</server><url>https://me:S3@h/</url></settings>",
        "<settings><server><id>a</id></server><url>https://h/</url></settings>",
    ),
}
PARSERS = {"yarn": yaml.safe_load, "cargo": tomllib.loads, "maven": ElementTree.fromstring}


@pytest.mark.parametrize("tool", SETTINGS)
def test_a_settings_file_loses_its_credentials_and_nothing_else(tool):
    text, left = SETTINGS[tool]
    assert without_secrets(text) == left == without_secrets(left)
    PARSERS.get(tool, str)(left)
