"""Puts real toolchains in a scratch home, where their installers would, each with a project.

The programs come from the folder that scripts/install-toolchains fills.
"""

import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import indexes

from harness import ROOT

FETCHED = (ROOT / ".toolchains").resolve()
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
SAID = "hello from the app"


@dataclass
class Work:
    """The last command of each list prints SAID, which takes the installed package."""

    program: Path  # it must be this copy that runs, and not the system's
    commands: list[str]  # these install a package, build, and run tests
    outputs: list[str]  # what they make in the project, which is removed before the second run
    afterwards: list[str]  # for the user to run, outside the agent
    again: list[str] = field(default_factory=list)  # for the second run, if it differs


def install(cli, name, place):
    """Returns the folder in the home. Its files are hard links, where the disk allows that."""

    def put(source, target):
        if os.path.basename(os.path.dirname(source)) == "bin":
            with open(source, "rb") as file:
                script = file.read() if file.peek(2).startswith(b"#!") else b""
            if bytes(top) in script:  # its first line names its interpreter
                Path(target).write_bytes(script.replace(bytes(top), bytes(folder)))
                return shutil.copymode(source, target)
        try:
            return os.link(source, target)
        except OSError:
            return shutil.copy2(source, target)

    top, folder = FETCHED / name, cli.home / place
    shutil.copytree(top, folder, symlinks=True, copy_function=put, dirs_exist_ok=True)
    return folder


def on_path(cli, folder):
    cli.env["PATH"] = f"{folder}:{cli.env['PATH']}"
    return folder


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def as_user(cli, command):
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=cli.project,
        env=cli.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


# --- Python ---------------------------------------------------------------------------------------

PYTHON_TEST = """import unittest
import app

class Test(unittest.TestCase):
    def test_it(self):
        print(app.LINE)
"""
PYPROJECT = """[project]
name = "app"
version = "1.0"
description = "An app"
requires-python = ">=3.9"
"""


def python_index(cli, index):
    url = indexes.python_index(index, (FETCHED / "wheels").iterdir())
    # pip keeps what it fetched over plain HTTP only if the host is trusted.
    settings = f"[global]\nindex-url = {url}\ntrusted-host = {index.host}\n"
    cli.write("~/.config/pip/pip.conf", settings)
    return url


def python_project(cli, more=indexes.FLIT):
    cli.write("pyproject.toml", PYPROJECT + more)
    cli.write("app.py", 'import greeting\nLINE = f"{greeting.WORD} from the app"\n')
    cli.write("test_app.py", PYTHON_TEST)


def pip(cli, index):
    python_index(cli, index)
    python_project(cli)
    test = ".venv/bin/python -m unittest"
    commands = [
        "python3 -m venv .venv",
        ".venv/bin/pip install greeting",
        ".venv/bin/pip wheel --wheel-dir dist .",
        test,
    ]
    program = Path(shutil.which("python3", path=SYSTEM_PATH))
    return Work(program, commands, [".venv", "dist"], [".venv/bin/pip install farewell", test])


def pyenv(cli, index):
    root = install(cli, "pyenv", ".pyenv")
    install(cli, "python", ".pyenv/versions/3.12.0")
    link(on_path(cli, root / "bin") / "pyenv", "../libexec/pyenv")
    cli.env["PYENV_ROOT"] = str(root)
    as_user(cli, "pyenv rehash && pyenv local 3.12.0")
    work = pip(cli, index)
    work.program = on_path(cli, root / "shims") / "python3"
    return work


def uv(cli, index):
    program = on_path(cli, cli.home / ".local/bin") / "uv"
    program.parent.mkdir(parents=True)
    shutil.copy(FETCHED / "uv/bin/uv", program)
    install(cli, "python", f".local/share/uv/python/cpython-3.12.0-linux-{os.uname().machine}-gnu")
    settings = 'python-preference = "only-managed"\npython-downloads = "never"\n'
    source = f'[[index]]\nurl = "{python_index(cli, index)}"\ndefault = true\n'
    cli.write("~/.config/uv/uv.toml", settings + source)
    python_project(cli)
    test = "uv run python -m unittest"
    afterwards = [".venv/bin/python -m unittest", "uv add farewell", test]
    return Work(program, ["uv add greeting", "uv build", test], [".venv", "dist"], afterwards)


def poetry(cli, index):
    """It is installed as by pipx, and keeps the project's environment in the home."""
    own = install(cli, "poetry", ".local/share/pipx/venvs/poetry")
    program = link(on_path(cli, cli.home / ".local/bin") / "poetry", own / "bin/poetry")
    source = f'[[tool.poetry.source]]\nname = "ours"\nurl = "{python_index(cli, index)}"\n'
    python_project(cli, source)  # Poetry takes an index only from the project
    test = "poetry run python -m unittest"
    commands = ["poetry add greeting", "poetry build", test]
    again = [test, "poetry install", "poetry build", test]  # the environment must have lasted
    return Work(program, commands, ["dist"], ["poetry install", "poetry add farewell", test], again)


def pre_commit(cli, index):
    """It is installed as by `uv tool`, and runs from git's hook too."""
    own = install(cli, "pre-commit", ".local/share/uv/tools/pre-commit")
    program = link(on_path(cli, cli.home / ".local/bin") / "pre-commit", own / "bin/pre-commit")
    python_index(cli, index)
    # Otherwise virtualenv would ask the public index about newer versions of pip.
    cli.write("~/.config/virtualenv/virtualenv.ini", "[virtualenv]\nno_periodic_update = true\n")
    hooks = [{"id": "greet", "verbose": True}]
    repository = {"repo": indexes.hook_repository(index), "rev": "v1.0", "hooks": hooks}
    cli.write(".pre-commit-config.yaml", {"repos": [repository]})
    as_user(cli, "git add . && pre-commit install")
    commands = ["pre-commit run --all-files", "git commit --allow-empty -m Change"]
    return Work(program, commands, [], commands)


# --- Node -----------------------------------------------------------------------------------------

NODE_BUILD = """const fs = require("fs")
fs.mkdirSync("dist", { recursive: true })
fs.writeFileSync("dist/app.js", 'exports.line = require("greeting").word + " from the app"')
"""
NODE_TEST = 'require("node:test")("it", () => console.log(require("./dist/app").line))\n'


def node_project(cli, index, manager):
    folder = on_path(cli, install(cli, "node", ".nvm/versions/node/v22.0.0") / "bin")
    cli.env |= {"NVM_DIR": str(cli.home / ".nvm"), "NVM_BIN": str(folder)}
    cli.write("~/.npmrc", f"registry={indexes.npm_registry(index)}\n")
    scripts = {"build": "node build.js", "test": "node --test"}
    cli.write("package.json", {"name": "app", "version": "1.0.0", "scripts": scripts})
    cli.write("build.js", NODE_BUILD)
    cli.write("app.test.js", NODE_TEST)
    test = f"{manager} test"
    commands = [f"{manager} add greeting", f"{manager} run build", test]
    afterwards = ["node --test", f"{manager} add farewell", test]
    return Work(folder / manager, commands, ["node_modules", "dist"], afterwards)


def npm(cli, index):
    return node_project(cli, index, "npm")


def pnpm(cli, index):
    work = node_project(cli, index, "pnpm")
    if cli.command[0] == "bwrap":  # without namespaces the store has another path, and pnpm minds
        work.afterwards.insert(1, "CI=true pnpm install")
    return work


# --- Compiled languages ---------------------------------------------------------------------------

CARGO_SETTINGS = """[source.crates-io]
replace-with = "ours"

[registries.ours]
index = "{url}"
"""
RUST_SOURCE = """#[test]
fn it() {
    println!("{} from the app", greeting::WORD);
}

fn main() {}
"""


def cargo(cli, index):
    toolchain = f"stable-{os.uname().machine}-unknown-linux-gnu"
    install(cli, "rust", f".rustup/toolchains/{toolchain}")
    folder = on_path(cli, install(cli, "rustup", ".cargo/bin"))
    for name in ("cargo", "rustc", "rustdoc"):
        link(folder / name, "rustup")
    for name in ("downloads", "tmp", "update-hashes"):
        (cli.home / ".rustup" / name).mkdir()
    cli.write("~/.rustup/settings.toml", f'version = "12"\ndefault_toolchain = "{toolchain}"\n')
    cli.write("~/.cargo/config.toml", CARGO_SETTINGS.format(url=indexes.cargo_index(index)))
    cli.write("Cargo.toml", '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n')
    cli.write("src/main.rs", RUST_SOURCE)
    test = "cargo test -- --nocapture"
    return Work(folder / "cargo", ["cargo add greeting", "cargo build", test], ["target"], [test])


GO_SOURCE = """package main

import "example.test/greeting"

func main() { println(greeting.Word, "from the app") }
"""
GO_TEST = """package main

import "testing"

func TestIt(t *testing.T) { main() }
"""


def go(cli, index):
    folder = on_path(cli, install(cli, "go/go", "sdk/go") / "bin")
    cli.write("~/.config/go/env", f"GOPROXY={indexes.go_proxy(index)}\nGOSUMDB=off\n")
    cli.write("go.mod", "module example.test/app\n\ngo 1.21\n")
    cli.write("main.go", GO_SOURCE)
    cli.write("main_test.go", GO_TEST)
    commands = ["go mod tidy", "go build -o dist/app", "go test -v -vet=off"]
    return Work(folder / "go", commands, ["dist"], ["go mod download", "dist/app"])


MAVEN_SETTINGS = """<settings><mirrors><mirror>
  <id>ours</id><mirrorOf>*</mirrorOf><url>{url}</url>
</mirror></mirrors></settings>
"""
POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>test.example</groupId><artifactId>app</artifactId><version>1.0</version>
  <properties><maven.compiler.release>11</maven.compiler.release></properties>
  <dependencies>
    <dependency>
      <groupId>test.example</groupId><artifactId>greeting</artifactId><version>1.0</version>
    </dependency>
    <dependency>
      <groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version>
    </dependency>
  </dependencies>
  <build><plugins>{plugins}</plugins></build>
</project>
"""
JAVA_SOURCE = """public class App {
    static String line = greeting.Greeting.word + " from the app";
}
"""
JAVA_TEST = """public class AppTest {
    @org.junit.Test public void it() { System.out.println(App.line); }
}
"""


def maven(cli, index):
    """It is installed as by SDKMAN."""
    own = install(cli, "maven/opt/maven", ".sdkman/candidates/maven/3.9.0")
    folder = on_path(cli, link(own.with_name("current"), own) / "bin")
    # Java takes the home from the list of users, and would otherwise use the real one.
    cli.env["JAVA_TOOL_OPTIONS"] = f"-Duser.home={cli.home} -XX:TieredStopAtLevel=1"
    cli.write("~/.m2/settings.xml", MAVEN_SETTINGS.format(url=indexes.maven_repository(index)))
    plugins = ""
    for name in (f"maven-{job}-plugin" for job in ("resources", "compiler", "surefire", "jar")):
        # The folders of older versions only point to the one that has the jar.
        [jar] = indexes.DEBIAN_MAVEN.glob(f"org/apache/maven/plugins/{name}/*/*.jar")
        version = jar.parent.name
        plugins += f"<plugin><artifactId>{name}</artifactId><version>{version}</version></plugin>"
    cli.write("pom.xml", POM.format(plugins=plugins))
    cli.write("src/main/java/App.java", JAVA_SOURCE)
    cli.write("src/test/java/AppTest.java", JAVA_TEST)
    # Debian's files have no checksums, and Maven warns of each at length unless it is quiet.
    return Work(folder / "mvn", ["mvn -B -q package"], ["target"], ["mvn -B -q test"])


# --- A browser ------------------------------------------------------------------------------------

# Chromium's own sandbox works neither for root nor without user namespaces.
CHROMIUM = (
    "chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run"
    " --disable-background-networking --disable-component-update --disable-sync"
    " --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1'"
)


def chromium(cli, index):
    """It runs once with no profile, and once with one that keeps the script that it fetched."""
    script = f'<script src="{indexes.browser_script(index)}"></script>'
    cli.write("app.html", f'{script}<script>document.write(word + " from the app")</script>')
    cli.write("plain.html", "<p>A page</p>")
    picture = f"{CHROMIUM} --screenshot=page.png plain.html && test -s page.png"
    test = f'{CHROMIUM} --user-data-dir="$HOME/.config/chromium" --dump-dom app.html'
    program = Path(shutil.which("chromium", path=SYSTEM_PATH))
    return Work(program, [picture, test], ["page.png"], [test])


TOOLCHAINS = [pip, uv, poetry, pyenv, npm, pnpm, cargo, go, maven, pre_commit, chromium]
