"""The paths that the sandbox treats specially: the system, set-up files and credential stores."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from minikit.common.paths import claude_home, config_folder, home, state_folder, tokens_folder

TMP, SHARED_MEMORY = "/tmp", "/dev/shm"
# The folders in `/` that commands can see. Any other may hold the user's files.
SYSTEM = (
    *("bin", "boot", "dev", "etc", "gnu", "lib", "lib32", "lib64", "libx32", "nix", "opt"),
    *("proc", "run", "sbin", "snap", "sys", "tmp", "usr", "var"),
)
USERS_IN_SYSTEM = ("/run/media", "/run/secrets", "/run/user", "/var/home", "/var/mail", "/var/tmp")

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
    stores += [tokens_folder(environ), state / "undo", state / "homes"]
    with suppress(OSError):  # without a token it only names a registry, which npm needs to know
        if b"_auth" in (npmrc := user / ".npmrc").read_bytes() or b"_pass" in npmrc.read_bytes():
            stores.append(npmrc)
    return [path for path in dict.fromkeys(stores) if path.is_absolute()]
