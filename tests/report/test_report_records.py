"""The page and the JSON that `run_agent` writes replace only earlier ones."""

import pytest

from mini_agent import run_agent
from scripted import Call
from typedefs import SetupError

pytestmark = pytest.mark.anyio


async def run(cli, name):
    options = {"cwd": cli.project, "environ": cli.env, "permission_mode": "bypassPermissions"}
    return await run_agent(cli.project / name, "go", **options)


async def test_an_earlier_run_is_replaced(cli, model):
    model.script("The first.", "The second.")
    await run(cli, "job")
    await run(cli, "job")
    assert all("The second." in path.read_text() for path in cli.project.glob("job.*"))


async def test_a_page_of_the_users_is_kept_and_nothing_is_paid_for(cli, model):
    page = cli.write("index.html", "<!doctype html>\n<p>Mine")
    with pytest.raises(SetupError, match="another task name"):
        await run(cli, "index")
    assert page.read_text().endswith("Mine") and model.requests == []


@pytest.mark.parametrize("name", ["job.html", "job.json"])
async def test_what_the_run_itself_wrote_is_kept(cli, model, name):
    model.script(Call("Write", file_path=name, content="The work"), "Done.")
    with pytest.raises(SetupError, match="another task name"):
        await run(cli, "job")
    assert (cli.project / name).read_text() == "The work"


@pytest.mark.parametrize("name", ["job.html", "job.json"])
async def test_a_link_that_a_command_made_is_not_followed(cli, model, name):
    model.script(Call("Bash", command=f"ln -s {cli.home}/.profile {name}"), "Done.")
    with pytest.raises(SetupError, match="another task name"):
        await run(cli, "job")
    assert not (cli.home / ".profile").exists()
