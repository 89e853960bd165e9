"""What the tests of undo share: repositories, and an agent that can be restarted."""

import os
from pathlib import Path

import pytest

from harness import git
from scripted import Call, Say


class Talk:
    def __init__(self, cli):
        self.cli = cli
        self.agent = self.session = None

    async def restart(self, **flags):
        """A new agent, on the latest conversation if there is one."""
        await self.close()
        latest = self.cli.transcripts[-1] if self.cli.transcripts else None
        self.agent = await self.cli.agent(resume=latest, **flags).__aenter__()
        self.session = self.agent._conversation

    async def close(self):
        if self.agent:
            await self.agent.close()

    async def turn(self, *steps, prompt="go"):
        if not self.agent:
            await self.restart()
        self.cli.model.script(*steps, "Done.")
        outcome = await self.agent.run(prompt)
        self.cli.check_requests()
        return outcome

    async def undo(self):
        return await self.agent.undo()

    async def diff(self):
        return await self.agent.diff()


@pytest.fixture(name="talk")
async def talk_fixture(cli):
    talk = Talk(cli)
    yield talk
    await talk.close()


def bash(command):
    return Call("Bash", command=command)


def write(name, content):
    return Call("Write", file_path=str(name), content=content)


def edit(name, old, new):
    change = Call("Edit", file_path=name, old_string=old, new_string=new)
    return Say(Call("Read", file_path=name), change)


def commit(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--allow-empty", "--message", "x")


def repository(folder, files, *options):
    config = "[user]\nname = T\nemail = t@example.com\n[maintenance]\nauto = false\n"
    (Path.home() / ".gitconfig").write_text(config)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "init", "--template=", *options)
    commit(folder)


def picture(top):
    """The mode and contents of everything under a folder, git's own folders aside."""
    found = {}
    for path in top.rglob("*"):
        name = path.relative_to(top)
        if ".git" not in name.parts:
            is_file = path.is_file() and not path.is_symlink()
            other = os.readlink(path) if path.is_symlink() else None
            found[str(name)] = (path.lstat().st_mode, path.read_bytes() if is_file else other)
    return found
