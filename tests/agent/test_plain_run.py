"""The optional parts cost a plain run nothing."""

import re

from scripted import Call

OPTIONAL = re.compile(
    r"(minikit\.(jobs|team|evals|report|tracing|servers|fronts\.(web|acp|worker|terminal))"
    r"|minikit\.host\.(hook_servers|tool_response|doctor|transcript\.(branches|replay))"
    r"|fastapi|starlette|uvicorn|dbos|sqlalchemy|acp|opentelemetry|sqlite3|numpy|onnxruntime"
    r"|litellm|mcp|rich|prompt_toolkit|huggingface_hub)(\.|$)"
)


def imported_by(cli, *flags):
    cli.env["PYTHONPROFILEIMPORTTIME"] = "1"
    cli.model.script(Call("Bash", command="echo hello"), "Done.")
    lines = cli.run("-p", "go", *flags).stderr.splitlines()
    assert cli.results == ["hello"]
    return [line.split("|")[-1].strip() for line in lines if line.startswith("import time:")]


def test_a_plain_run_imports_no_optional_part(cli):
    cli.set_up(permissions={"deny": ["Read(./.env)"]})
    cli.write("CLAUDE.md", "Be brief.")
    modules = imported_by(cli)
    assert "minikit.host.session" in modules
    assert list(filter(OPTIONAL.match, modules)) == []


def test_one_that_is_asked_for_is_imported(cli):
    assert "sqlite3" in filter(OPTIONAL.match, imported_by(cli, "--with", "search"))
