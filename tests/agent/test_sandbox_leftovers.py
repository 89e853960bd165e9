"""What one command leaves behind harms neither the next command nor the user."""

import asyncio
import os
import sys

import pytest
from sandboxing import FULL, box_fixture, is_held, only, patterns, shell_fixture, until  # noqa: F401

from minikit.config.local_settings import write_local_settings

pytestmark = pytest.mark.anyio

AGENT = """
import asyncio, os, pathlib
from minikit.workspace.shell.shell import Shell
async def main():
    shell = Shell(pathlib.Path.cwd(), os.environ)
    await shell.run("(setsid flock lock sh -c 'touch up; sleep 60' &> /dev/null &)", 60)
    await asyncio.sleep(60)
asyncio.run(main())
"""


async def test_an_unconfined_daemon_ends_with_a_killed_agent(project):
    agent = await asyncio.create_subprocess_exec(sys.executable, "-c", AGENT, cwd=project)
    try:
        await until((project / "up").exists)
    finally:
        agent.kill()
        await agent.wait()
    await until(lambda: not is_held(project / "lock"))


@only(FULL)
async def test_a_denied_file_stays_denied_when_the_user_replaces_it(shell, project):
    secret = project / ".env"
    secret.write_text("SECRET")
    for _ in range(3):
        assert "SECRET" not in (await shell.confined("cat .env", unreadable=(secret,))).text
        os.link(secret, project / "spare")
        secret.unlink()
        (project / "spare").rename(secret)


@only(FULL)
async def test_the_thread_that_starts_commands_is_out_of_their_reach(shell):
    trial = (
        "for t in /proc/1/task/*; do (: < $t/mem || ls $t/root/) &> /dev/null && echo OPEN; done"
    )
    assert "OPEN" not in (await shell.confined(trial)).text


@only(FULL)
@pytest.mark.parametrize("folder", [".", "a/b"])
async def test_a_new_repository_works_but_runs_no_program(shell, project, folder):
    result = await shell.confined(f"""git init -q {folder}; cd {folder}
        git config user.name a; git config user.email a@b; git config core.fsmonitor 'touch ran'
        echo 'touch ran' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit""")
    assert "core.fsmonitor" in result.text and "hooks" in result.text
    used = await shell.run(f"cd {folder}; git status; git commit --allow-empty -m one", 60)
    assert not used.is_error and not (project / folder / "ran").exists()
    assert "refused" not in (await shell.confined(f"git clone -q {folder} copy")).text


@only(FULL)
async def test_a_new_denied_path_is_refused(shell, project):
    rules = patterns(f"{project}/secrets/**", "/**/.env")
    await shell.confined("mkdir secrets; touch secrets/a .env", unwritable_patterns=rules)
    assert not (project / "secrets").exists() and not (project / ".env").exists()


@only(FULL)
async def test_settings_that_the_agent_saves_during_a_command_stay(shell, project):
    command = "touch up; until [ -e go ]; do sleep 0.01; done; touch .claude/settings.json"
    running = asyncio.create_task(shell.confined(command))
    await until((project / "up").exists)
    write_local_settings(project / ".claude/settings.local.json", {}, os.environ)
    (project / "go").touch()
    await running
    assert (project / ".claude/settings.local.json").exists()
    assert not (project / ".claude/settings.json").exists()
