"""The paths that the sandbox treats specially: set-up files, credential stores and caches."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from minikit.common.paths import claude_home, config_folder, home, state_folder, tokens_folder

# Whoever can write these can grant permissions, or have commands run outside the sandbox.
SET_UP = (".claude", ".mcp.json")
PROTECTED = (".git", *SET_UP)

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

CACHES = {  # the variable that moves it, and where it is under the home otherwise
    "XDG_CACHE_HOME": ".cache",
    "npm_config_cache": ".npm",
    "CARGO_HOME": ".cargo",
    "GRADLE_USER_HOME": ".gradle",
    "MAVEN_OPTS": ".m2/repository",
    "GOMODCACHE": "go/pkg/mod",
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
    "UV_CACHE_DIR": None,
    "PIP_CACHE_DIR": None,
    "NPM_CONFIG_CACHE": None,
}


def own_folders_in(folders: Iterable[Path], environ: Mapping[str, str]) -> list[Path]:
    """The user's settings, memories and trust, where they lie inside one of these real paths."""
    own = (claude_home(environ), config_folder(environ), state_folder(environ))
    outer = set(folders)
    return [path for path in map(Path.resolve, own) if not outer.isdisjoint(path.parents)]


def credential_stores(environ: Mapping[str, str]) -> list[Path]:
    """Whether or not they exist."""
    user, claude, state = home(environ), claude_home(environ), state_folder(environ)
    config = Path(environ.get("XDG_CONFIG_HOME") or user / ".config")
    stores = [user / name for name in CREDENTIALS_IN_HOME]
    stores += [config / name for name in CREDENTIALS_IN_CONFIG]
    stores += [Path(environ[v], name) for v, name in MOVED_CREDENTIALS.items() if environ.get(v)]
    stores += [claude / ".credentials.json", claude / ".claude.json"]
    stores += [tokens_folder(environ), state / "undo"]
    with suppress(OSError):  # without a token it only names a registry, which npm needs to know
        if b"_auth" in (npmrc := user / ".npmrc").read_bytes() or b"_pass" in npmrc.read_bytes():
            stores.append(npmrc)
    return [path for path in dict.fromkeys(stores) if path.is_absolute()]


@dataclass(frozen=True)
class Cache:
    variable: str
    path: Path  # the user's real one, which may not exist

    def moved_to(self, folder: str, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables that make a toolchain use `folder`, where no overlay can be had."""
        if self.variable == "MAVEN_OPTS":
            options = f"{environ.get(self.variable, '')} -Dmaven.repo.local={folder}"
            return {self.variable: options.strip()}
        if self.variable == "CARGO_HOME" and (config := self.path / "config.toml").exists():
            with suppress(OSError):
                Path(folder).mkdir(parents=True)
                Path(folder, config.name).symlink_to(config)
        if self.variable == "UV_PYTHON_INSTALL_DIR" and self.path.exists():
            return {}  # or uv would no longer find the Pythons that are installed
        return {self.variable: folder}


def caches(environ: Mapping[str, str]) -> list[Cache]:
    found = []
    for variable, usual in CACHES.items():
        if environ.get(variable, "").startswith("/"):
            found.append(Cache(variable, Path(environ[variable]).resolve()))
        elif usual:
            found.append(Cache(variable, (home(environ) / usual).resolve()))
    return found
