"""Small package indexes on loopback. Each offers `greeting`, which says hello."""

import hashlib
import io
import json
import re
import subprocess
import tarfile
import threading
import zipfile
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import git

# The packages themselves, as opposed to the pages that list them.
DOWNLOAD = re.compile(r"\.(whl|tgz|crate|zip|jar|js)$|/objects/")
DEBIAN_MAVEN = Path("/usr/share/maven-repo")
FLIT = '[build-system]\nrequires = ["flit_core"]\nbuild-backend = "flit_core.buildapi"\n'


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.requests.append(self.path)
        return super().send_head()

    def end_headers(self):
        lasts = DOWNLOAD.search(self.path)
        self.send_header("Cache-Control", "max-age=31536000, immutable" if lasts else "no-cache")
        super().end_headers()

    def log_message(self, *arguments):
        pass


class Index(ThreadingHTTPServer):
    """Serves a folder, and keeps the path of each request."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.folder = folder
        self.requests = []
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def take_requests(self):
        taken, self.requests = self.requests, []
        return taken

    def put(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_bytes(content))
        return path


def as_bytes(content):
    if isinstance(content, dict):
        content = json.dumps(content)
    return content.encode() if isinstance(content, str) else content


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, as_bytes(content))
    return buffer.getvalue()


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data := as_bytes(content))
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def python_index(index, other_wheels):
    """As PEP 503 lays it out."""
    wheels = {path.name: path.read_bytes() for path in other_wheels}
    for name in ("greeting", "farewell"):
        info = f"{name}-1.0.dist-info"
        files = {
            f"{name}.py": 'WORD = "hello"\n',
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        record = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
        wheels[f"{name}-1.0-py3-none-any.whl"] = zipped(files | {f"{info}/RECORD": record})
    for file, data in wheels.items():
        folder = f"simple/{file.partition('-')[0].replace('_', '-')}"
        link = f'<a href="{file}#sha256={hashlib.sha256(data).hexdigest()}">{file}</a>'
        index.put(f"{folder}/{file}", data)
        index.put(f"{folder}/index.html", f"<!DOCTYPE html>\n{link}\n")
    return f"{index.url}/simple"


def npm_registry(index):
    for name in ("greeting", "farewell"):
        manifest = {"name": name, "version": "1.0.0"}
        source = 'exports.word = "hello"\n'
        data = tarred({"package/package.json": manifest, "package/index.js": source})
        index.put(file := f"npm/files/{name}-1.0.0.tgz", data)
        integrity = f"sha512-{b64encode(hashlib.sha512(data).digest()).decode()}"
        release = manifest | {"dist": {"tarball": f"{index.url}/{file}", "integrity": integrity}}
        listing = {
            "name": name,
            "dist-tags": {"latest": "1.0.0"},
            "versions": {"1.0.0": release},
            "time": {"1.0.0": "2020-01-01T00:00:00Z"},
        }
        index.put(f"npm/{name}", listing)
    return f"{index.url}/npm/"


def cargo_index(index):
    files = {
        "greeting-1.0.0/Cargo.toml": '[package]\nname = "greeting"\nversion = "1.0.0"\n',
        "greeting-1.0.0/src/lib.rs": 'pub const WORD: &str = "hello";\n',
    }
    index.put("cargo/greeting-1.0.0.crate", data := tarred(files))
    index.put("cargo/config.json", {"dl": f"{index.url}/cargo/{{crate}}-{{version}}.crate"})
    release = {"name": "greeting", "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    index.put("cargo/gr/ee/greeting", release | {"cksum": hashlib.sha256(data).hexdigest()})
    return f"sparse+{index.url}/cargo/"


def go_proxy(index):
    module = "example.test/greeting"
    files = {
        f"{module}@v1.0.0/go.mod": f"module {module}\n",
        f"{module}@v1.0.0/greeting.go": 'package greeting\n\nconst Word = "hello"\n',
    }
    index.put(f"go/{module}/@v/list", "v1.0.0\n")
    index.put(f"go/{module}/@v/v1.0.0.info", {"Version": "v1.0.0"})
    index.put(f"go/{module}/@v/v1.0.0.mod", f"module {module}\n")
    index.put(f"go/{module}/@v/v1.0.0.zip", zipped(files))
    return f"{index.url}/go"


def maven_repository(index):
    """Maven's own plugins and JUnit are Debian's."""
    source = 'package greeting; public class Greeting { public static String word = "hello"; }'
    path = index.put("Greeting.java", source)
    subprocess.run(["javac", "--release", "11", path], check=True)
    stem = "maven/test/example/greeting/1.0/greeting-1.0"
    compiled = path.with_suffix(".class").read_bytes()
    index.put(f"{stem}.jar", zipped({"greeting/Greeting.class": compiled}))
    names = "<groupId>test.example</groupId><artifactId>greeting</artifactId><version>1.0</version>"
    index.put(f"{stem}.pom", f"<project><modelVersion>4.0.0</modelVersion>{names}</project>")
    for group in DEBIAN_MAVEN.iterdir():
        (index.folder / "maven" / group.name).symlink_to(group)
    return f"{index.url}/maven"


def hook_repository(index):
    """A hook for pre-commit, which git fetches as plain files."""
    project = 'name = "hook"\nversion = "1.0"\ndescription = "A hook"\ndependencies = ["greeting"]'
    hook = "{id: greet, name: greet, entry: python -m hook, language: python, always_run: true}"
    index.put("hooks/pyproject.toml", f"{FLIT}[project]\n{project}\n")
    index.put("hooks/hook.py", 'import greeting\nprint(greeting.WORD, "from the app")\n')
    folder = index.put("hooks/.pre-commit-hooks.yaml", f"- {hook}\n").parent
    for command in ("init", "add .", "commit -m Start", "tag v1.0", "update-server-info"):
        git(folder, *command.split())
    return f"{index.url}/hooks/.git"


def browser_script(index):
    index.put("web/greeting.js", 'const word = "hello"\n')
    return f"{index.url}/web/greeting.js"
