"""Finds out whether an extra is installed, and says how to get it."""

import shlex
import subprocess
import sys
from collections.abc import Mapping
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from typedefs import SetupError

INSTALLER = Path(__file__).resolve().parents[2] / "scripts" / "environment.py"
# A module by which each extra is known.
EXTRAS = {
    "acp": "acp",
    "convert": "gguf",
    "embeddings": "onnxruntime",
    "local": "llama_cpp",
    "otel": "opentelemetry.sdk",
    "serve": "dbos",
}


def may_install(environ: Mapping[str, str]) -> bool:
    """scripts/run sets the variable. An environment that somebody else made is left alone."""
    at_home = Path(sys.prefix).resolve() == (INSTALLER.parent.parent / ".venv").resolve()
    return at_home and environ.get("MINI_AGENT_MAY_INSTALL") == "1"


def has_extra(name: str) -> bool:
    try:
        return find_spec(EXTRAS[name]) is not None
    except ModuleNotFoundError:  # of the package that it is in
        return False


def how_to_install(name: str) -> str:
    """Names this interpreter, since under pipx the `pip` on the PATH belongs to another one."""
    python = shlex.quote(sys.executable)
    return f"In your clone of mini-agent, run: {python} -m pip install '.[{name}]'"


def require_extra(name: str, environ: Mapping[str, str]) -> None:
    """Under scripts/run it is installed if need be, which blocks."""
    if not has_extra(name) and may_install(environ):
        subprocess.run([sys.executable, "-I", INSTALLER, name], stdin=subprocess.DEVNULL)
        invalidate_caches()
    if not has_extra(name):
        raise SetupError(f"This needs the {name} extra. {how_to_install(name)}")
