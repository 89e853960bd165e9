"""What commands get of the user's files: the system and toolchains, but no credential store."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from minikit.common import paths
from minikit.common.git import Git
from minikit.common.paths import is_git_folder, is_within, outermost, repository_root
from minikit.workspace.sandbox.git_settings import Entry, expand_home, settings_of

TMP, SHARED_MEMORY = "/tmp", "/dev/shm"
# The folders in `/` that commands can see. Any other may hold the user's files.
SYSTEM = (
    *("bin", "boot", "dev", "etc", "gnu", "lib", "lib32", "lib64", "libx32", "nix", "opt"),
    *("proc", "run", "sbin", "snap", "sys", "tmp", "usr", "var"),
)
USERS_IN_SYSTEM = ("/run/media", "/run/secrets", "/run/user", "/var/home", "/var/mail", "/var/tmp")

# Each of these is named from the home.
PROGRAMS = """
    .pyenv .rye .pixi .conda/envs miniconda3 anaconda3 miniforge3 mambaforge micromamba
    .virtualenvs .local/lib .local/pipx .local/share/pipx .local/share/pypoetry
    .local/share/uv/python .local/share/uv/tools .nvm .volta .fnm .local/share/fnm .bun/bin
    .deno/bin .cache/node .cache/ms-playwright .cache/puppeteer .cache/Cypress .rustup .cargo/bin
    go/bin sdk .sdkman .jenv .jdks .gradle/jdks .rbenv .rvm .rubies .asdf .local/share/mise .ghcup
    .opam .dotnet .mix .local/bin .local/share/fonts .fonts Android/Sdk
""".split()  # noqa: SIM905
# A tool fills these again if they are missing, but it must be able to write to them.
STORES = """
    .cache/pip .cache/uv .cache/pypoetry .cache/pre-commit .cache/huggingface/hub .npm/_cacache
    .local/share/virtualenvs .local/share/pnpm .cache/pnpm .cache/yarn .yarn/berry .bun/install
    .cargo/registry .cargo/git go/pkg .cache/go-build .m2/repository .m2/wrapper .gradle/caches
    .gradle/wrapper .nuget/packages .local/share/gem .gem/ruby .pub-cache
""".split()  # noqa: SIM905
SETTINGS = """
    .gitconfig .config/git/config .config/git/ignore .config/git/attributes .config/pip/pip.conf
    .pip/pip.conf .config/uv/uv.toml .config/pypoetry/config.toml .condarc .npmrc .yarnrc
    .yarnrc.yml .config/pnpm/rc .config/pnpm/config.yaml .bunfig.toml .cargo/config .cargo/env
    .cargo/config.toml .config/go/env .m2/settings.xml .m2/toolchains.xml .gradle/gradle.properties
    .gemrc .config/mise/config.toml .tool-versions .python-version .nvmrc .editorconfig
""".split()  # noqa: SIM905
UV_PYTHONS = ".local/share/uv/python"
TOOLS_FOLDERS = {name.partition("/")[0] for name in (*PROGRAMS, *STORES)}
# The variables that move a part of the home elsewhere, each before any that moves what is around.
MOVED = {
    "UV_CACHE_DIR": ".cache/uv",
    "PIP_CACHE_DIR": ".cache/pip",
    "HF_HOME": ".cache/huggingface",
    "GOCACHE": ".cache/go-build",
    "GOMODCACHE": "go/pkg",
    "PNPM_HOME": ".local/share/pnpm",
    "npm_config_cache": ".npm",
    "NPM_CONFIG_CACHE": ".npm",
    "CARGO_HOME": ".cargo",
    "GRADLE_USER_HOME": ".gradle",
    "GOPATH": "go",
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_STATE_HOME": ".local/state",
    "HOME": "",
}
NAMES_PROGRAMS = re.compile(
    r"(PYTHON|NODE_|CLASS|LD_LIBRARY_|LIBRARY_|PKG_CONFIG_|GEM_|PLAYWRIGHT_BROWSERS_|)PATH"
    r"|(JAVA|RUSTUP|VOLTA|ANDROID|MAVEN|M2|GRADLE|GEM|CUDA|PIPX|POETRY|WORKON)_HOME"
    r"|(PYENV_|RBENV_|DOTNET_|GO)ROOT|(NVM|FNM|SDKMAN|ASDF_DATA|MISE_DATA|UV_PYTHON_INSTALL)_DIR"
    r"|VIRTUAL_ENV|CONDA_PREFIX|SSL_CERT_(FILE|DIR)|\w+_CA_(BUNDLE|CERTS)"
    r"|GIT_CONFIG_(GLOBAL|SYSTEM)|(PIP|UV)_CONFIG_FILE|PIP_CONSTRAINT"
)
GIT_FILES = re.compile(
    r"include(if\..*)?\.path|core\.(excludesfile|attributesfile|hookspath)|commit\.template"
    r"|init\.templatedir|http\.(.+\.)?sslcainfo"
)

CREDENTIALS_IN_HOME = (
    *(".ssh", ".gnupg", ".password-store", ".local/share/keyrings", ".netrc", ".git-credentials"),
    *(".aws", ".azure", ".kube", ".oci", ".docker/config.json", ".vault-token"),
    *(".terraform.d/credentials.tfrc.json", ".pgpass", ".my.cnf", ".pypirc", ".gem/credentials"),
    *(".cargo/credentials", ".cargo/credentials.toml", ".m2/settings-security.xml"),
    *(".cache/huggingface/token", ".cache/huggingface/stored_tokens"),
    *(".local/share/uv/credentials", ".codex/auth.json", ".claude.json", ".claude.json.backup"),
    *(".claude/.credentials.json", ".claude/backups", ".mozilla"),
)
CREDENTIALS_IN_CONFIG = (
    *("gh/hosts.yml", "glab-cli", "git/credentials", "gcloud", "op", "rclone"),
    *("google-chrome", "chromium"),
)
MOVED_CREDENTIALS = {  # a variable, and the store's path under the one that it names
    "GNUPGHOME": "",
    "NETRC": "",
    "AWS_SHARED_CREDENTIALS_FILE": "",
    "KUBECONFIG": "",
    "DOCKER_CONFIG": "config.json",
    "CARGO_HOME": "credentials.toml",
    "HF_HOME": "token",
}


def credential_stores(environ: Mapping[str, str]) -> list[Path]:
    """Lists them whether or not they exist."""
    user, claude = paths.home(environ), paths.claude_home(environ)
    state = paths.state_folder(environ)
    config = Path(environ.get("XDG_CONFIG_HOME") or user / ".config")
    stores = [user / name for name in CREDENTIALS_IN_HOME]
    stores += [config / name for name in CREDENTIALS_IN_CONFIG]
    stores += [Path(environ[v], name) for v, name in MOVED_CREDENTIALS.items() if environ.get(v)]
    stores += [claude / ".credentials.json", claude / ".claude.json"]
    stores += [paths.tokens_folder(environ), state / "undo", state / "homes"]
    with suppress(OSError):  # without a token it only names a registry, which npm needs to know
        if b"_auth" in (npmrc := user / ".npmrc").read_bytes() or b"_pass" in npmrc.read_bytes():
            stores.append(npmrc)
    return [path for path in dict.fromkeys(stores) if path.is_absolute()]


def is_users(name: str) -> bool:
    """Whether an entry of the home is likely to hold the user's own work, and not a tool's."""
    return bool(name) and name[0] != "." and name not in TOOLS_FOLDERS


class Toolchains:
    """Making one looks at the disk. The lists hold only what exists."""

    def __init__(
        self, cwd: Path, environ: Mapping[str, str], is_confined: bool, for_git: Mapping[str, str]
    ) -> None:
        """A confined agent's project has no say, since its files could name another user's."""
        self._environ = environ
        self.home = str(paths.home(environ))
        # By variable: the home, and the parts of it that are elsewhere.
        self.roots = {
            name: os.path.normpath(path)
            for name in MOVED
            if (path := environ.get(name, "").partition(os.pathsep)[0]).startswith("/")
        } | {"HOME": self.home}
        self._listed = [self.in_home(name) for name in (*PROGRAMS, *STORES, *SETTINGS)]
        root = repository_root(cwd) or cwd
        git = (None if is_confined else Git.at(root, for_git)) or Git.of_folder(Path("/"), for_git)
        entries = settings_of(git)
        of_git = list(self._named_by_git(root, entries))
        self.repositories = [] if is_confined else list(self._fetched_from(root, git, entries))
        settings = [*map(self.in_home, SETTINGS), *of_git]
        self.settings = list(filter(os.path.isfile, dict.fromkeys(settings)))
        self.uv_pythons = environ.get("UV_PYTHON_INSTALL_DIR") or self.in_home(UV_PYTHONS)
        of_pnpm = [*self.settings, f"{cwd}/.npmrc", f"{cwd}/pnpm-workspace.yaml"]
        self.names_pnpm_store = any(map(_names_store, of_pnpm))
        self.stores = list(filter(os.path.isdir, map(self.in_home, STORES)))
        programs = [*map(self.in_home, PROGRAMS), *self._programs_in_use()]
        programs += [] if is_confined else _python_of(cwd / ".venv")
        programs += [p for p in of_git if os.path.isdir(p) or not is_within(p, [self.home])]
        programs += _linked_hooks(git, of_git) if git else []
        self.programs = outermost([path for path in programs if self._is_apart(path)])
        # One of those folders may be another project, as on PYTHONPATH.
        self.env_files = [str(path) for top in self.programs for path in Path(top).glob(".env*")]

    def in_home(self, name: str) -> str:
        """Where the user has the thing that is usually at this name."""
        for variable, root in self.roots.items():
            if MOVED[variable] and is_within(name, [MOVED[variable]]):
                return root + name.removeprefix(MOVED[variable])
        return os.path.join(self.home, name)

    def _is_apart(self, path: str) -> bool:
        """A folder such as `~/.local` is too much to show, and so is `/tmp`."""
        if not os.path.exists(path):
            return False
        real = os.path.realpath(path)
        held = (*self._listed, os.path.realpath(self.home) + "/", "/tmp/")
        return not any(inner != path and is_within(inner, [path, real]) for inner in held)

    def _programs_in_use(self) -> Iterator[str]:
        yield from (sys.prefix, sys.base_prefix)
        for name, value in self._environ.items():
            if NAMES_PROGRAMS.fullmatch(name):
                yield from _paths_in(value)
        for folder in _paths_in(self._environ.get("PATH", "")):
            yield from _with_prefix(folder)
            if folder == "/usr/local/bin" or is_within(folder, [self.home]):
                for program in _links_in(folder):
                    yield from (program, *_with_prefix(os.path.dirname(program))[1:])

    def _named_by_git(self, root: Path, entries: list[Entry]) -> Iterator[str]:
        for origin, key, value in entries:
            folder = (root / origin).parent if key.startswith("include") else root
            path = os.path.normpath(folder / expand_home(value, self.home))
            if GIT_FILES.fullmatch(key) and not is_within(path, [str(root)]):
                yield path

    def _fetched_from(self, root: Path, git: Git | None, entries: list[Entry]) -> Iterator[str]:
        """The git folders on this machine that the project takes objects from."""
        urls = [url for _, key, url in entries if re.fullmatch(r"(remote|submodule)\..+\.url", key)]
        folders = [f"{root / expand_home(url, self.home)}" for url in urls]
        if git and (local := next(filter(os.path.isdir, folders), None)):
            # Submodules count only then, or any clone could name the user's other projects.
            modules = settings_of(git, "--file", str(root / ".gitmodules"))
            folders += [
                os.path.normpath(os.path.join(local, expand_home(url, self.home)))
                for _, key, url in modules
                if key.endswith(".url")
            ]
        with suppress(OSError):
            alternates = (root / ".git/objects/info/alternates").read_bytes()
            folders += map(os.path.dirname, os.fsdecode(alternates).splitlines())
        for path in folders:
            yield from filter(is_git_folder, (path, f"{path}/.git", f"{path}.git"))


def _linked_hooks(git: Git, named: list[str]) -> Iterator[str]:
    """Git silently skips a hook whose link leads to a file that it cannot see."""
    with suppress(OSError, ValueError):
        for folder in (*map(Path, named), paths.common_folder(git.folder) / "hooks"):
            hooks = [path for path in folder.glob("*") if path.is_file()]
            for hook in (path for path in hooks if os.access(path, os.X_OK)):
                if hook.is_symlink():
                    yield os.path.normpath(folder.resolve() / hook.readlink())
                if folder.is_symlink():
                    yield os.path.normpath(folder.parent / folder.readlink() / hook.name)


def _names_store(path: str) -> bool:
    with suppress(OSError):
        return os.path.isfile(path) and bool(re.search(rb"store(-d|D)ir", Path(path).read_bytes()))
    return False


def _python_of(environment: Path) -> list[str]:
    folder = Path(os.path.realpath(environment / "bin/python")).parent
    return _with_prefix(str(folder)) if any(folder.parent.glob("lib/python*/os.py")) else []


def _paths_in(value: str) -> list[str]:
    return [os.path.normpath(part) for part in value.split(os.pathsep) if part.startswith("/")]


def _with_prefix(folder: str) -> list[str]:
    """Programs need the libraries beside their folder, unless that is only some project's."""
    prefix, name = os.path.split(folder)
    is_projects = os.path.exists(f"{prefix}/.git")
    has_libraries = any(os.path.isdir(f"{prefix}/{each}") for each in ("lib", "libexec", "share"))
    is_installed = name == "shims" or (name == "bin" and has_libraries and not is_projects)
    return [folder, prefix] if is_installed else [folder]


def _links_in(folder: str) -> list[str]:
    """Where the folder's links to files lead."""
    with suppress(OSError), os.scandir(folder) as entries:
        return [os.path.realpath(link) for link in entries if link.is_symlink() and link.is_file()]
    return []
