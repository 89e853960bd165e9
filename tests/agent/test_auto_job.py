"""A whole job in the auto mode, through the installed command, with the real programs."""

import base64
import hashlib
import importlib.metadata
import io
import json
import socket
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import leave
from scripted import Call

pytestmark = pytest.mark.slow

PROMPT = r"(?<![>\w] )(?<![> ])> "
QUESTION = r"\[y/n(/a)?\]"
PYTEST_AND_ITS_NEEDS = ["pytest", "iniconfig", "packaging", "pluggy", "pygments"]

PYTHON_FILES = {
    "app.py": """\
import sys
from wsgiref.simple_server import make_server

from greeter import greet


def app(environ, start):
    start("200 OK", [])
    return [greet("nobody").encode()]


if __name__ == "__main__":
    make_server("127.0.0.1", int(sys.argv[1]), app).serve_forever()
""",
    "test_app.py": """\
from app import app


def test_app():
    assert app({}, print) == [b"Hello, world"]
""",
}
NODE_FILES = {
    "package.json": '{"scripts": {"test": "node test.js", "start": "node app.js"}}',
    "app.js": """\
exports.text = require("greeter")("nobody");
if (require.main === module)
  require("http").createServer((_, reply) => reply.end(exports.text)).listen(+process.argv[2]);
""",
    "test.js": """\
require("assert").equal(require("./app").text, "Hello, world");
console.log("1 passed");
""",
}


def write_wheel(folder, name, version, files):
    page = folder / "simple" / name
    page.mkdir(parents=True)
    with zipfile.ZipFile(page / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, data in files.items():
            wheel.writestr(path, data)


def publish_wheels(folder):
    """A package of our own, and pytest packed again from the files that are installed here."""
    info = "greeter-1.0.dist-info"
    greeter = {
        "greeter.py": "def greet(name):\n    return f'Hello, {name}'\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    write_wheel(folder, "greeter", "1.0", greeter)
    for name in PYTEST_AND_ITS_NEEDS:
        installed = importlib.metadata.distribution(name)
        paths = [
            path for path in installed.files if path.parts[0] != ".." and path.suffix != ".pyc"
        ]
        write_wheel(folder, name, installed.version, {str(p): p.read_binary() for p in paths})


def publish_npm_package(folder, url):
    manifest = {"name": "greeter", "version": "1.0.0"}
    files = {
        "package.json": json.dumps(manifest).encode(),
        "index.js": b"module.exports = (name) => `Hello, ${name}`;",
    }
    with tarfile.open(folder / "greeter.tgz", "w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    digest = base64.b64encode(hashlib.sha512((folder / "greeter.tgz").read_bytes()).digest())
    manifest["dist"] = {"tarball": f"{url}/greeter.tgz", "integrity": f"sha512-{digest.decode()}"}
    listing = {"name": "greeter", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest}}
    (folder / "greeter").write_text(json.dumps(listing))


@pytest.fixture
def index(tmp_path):
    """The HOST:PORT of a package index for pip and npm, on the host's loopback."""
    folder = tmp_path / "index"
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        address = f"127.0.0.1:{server.server_port}"
        publish_wheels(folder)
        publish_npm_package(folder, f"http://{address}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield address
        server.shutdown()


@pytest.fixture(autouse=True, params=["bubblewrap", "landlock"])
def backend(request, cli, sandbox_works):
    cli.env["MINI_AGENT_SANDBOX_BACKEND"] = sandbox_works(request.param)


def bash(command, **options):
    return Call("Bash", command=command, **options)


def prepare_job(cli, tool, index):
    """Makes the repository, and scripts the model."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    if tool == "pip":
        files, source = PYTHON_FILES, "app.py"
        options = f"--disable-pip-version-check --no-compile -i http://{index}/simple"
        install = ["python3 -m venv .venv", f".venv/bin/pip install {options} greeter pytest"]
        test, serve = ".venv/bin/pytest -q", f".venv/bin/python app.py {port}"
    else:
        files, source = NODE_FILES, "app.js"
        install = [f"npm install --no-audit --registry http://{index} greeter"]
        test, serve = "npm test", f"npm start -- {port}"

    # No machine-wide setting may send either program to a server that is not the test's.
    cli.env |= {"PIP_CONFIG_FILE": "/dev/null", "npm_config_update_notifier": "false"}
    cli.env["PATH"] = f"{sys.base_prefix}/bin:{cli.env['PATH']}"
    cli.write("~/.gitconfig", "[user]\nname = Tester\nemail = tester@example.com\n")
    for name, text in {**files, ".gitignore": ".venv\nnode_modules\n__pycache__\n"}.items():
        cli.write(name, text)
    cli.git("init", "-qb", "main")
    cli.git("add", ".")
    cli.git("commit", "-qm", "Start")

    cli.model.script(
        *map(bash, install),
        Call("Read", file_path=source),
        Call("Edit", file_path=source, old_string="nobody", new_string="world"),
        bash(test),
        bash(serve, run_in_background=True),
        bash(f"curl -s --retry 20 --retry-delay 1 --retry-connrefused http://127.0.0.1:{port}/"),
        bash("git switch -c greet"),
        bash("git add -A && git commit -m 'Greet the world'"),
        "The job is done.",
    )


def check_job(cli):
    assert [result.text for result in cli.last.results if result.is_error] == []
    tested, _, fetched, _, _ = cli.results[-5:]
    assert "1 passed" in tested
    assert fetched.startswith("Hello, world")
    assert cli.git("branch", "--show-current") == "greet\n"
    assert cli.git("log", "--format=%s").splitlines() == ["Greet the world", "Start"]
    assert cli.git("status", "--porcelain") == ""


@pytest.mark.parametrize("tool", ["pip", "npm"])
def test_a_script_needs_only_the_host_allowed(cli, index, tool):
    prepare_job(cli, tool, index)
    done = cli.run("-p", "greet the world", "--allow-host", index, "--output-format", "json")
    check_job(cli)
    assert json.loads(done.stdout)["permission_denials"] == []


@pytest.mark.parametrize("tool", ["pip", "npm"])
def test_at_the_prompt_the_only_question_is_for_the_host(cli, index, tool):
    prepare_job(cli, tool, index)
    child = cli.terminal()
    child.timeout = 90
    child.expect(PROMPT)
    child.sendline("greet the world")
    child.expect(QUESTION)
    assert index in child.before[-400:]
    child.sendline("y")
    child.expect(QUESTION + " y")  # the answer, as it is kept in the scrollback
    assert child.expect(["The job is done", QUESTION]) == 0, child.before
    child.expect(PROMPT)
    assert leave(child) == 0
    check_job(cli)
