"""Lets the scripts at the top of a checkout run under a Python that lacks their dependencies."""

import os
import sys
from importlib.util import find_spec


def ensure_environment(script: str) -> None:
    """Start `script` again in the checkout's own environment, unless this one will do."""
    script = os.path.realpath(script)
    root = os.path.dirname(script)
    launcher = os.path.join(root, "scripts", "python")
    at_home = sys.prefix == os.path.join(root, ".venv")
    equipped = all(find_spec(name) for name in ("httpx2", "litellm", "mcp", "wcmatch"))
    if os.path.exists(launcher) and not at_home and not equipped:
        os.execv(launcher, [launcher, "run", script, *sys.argv[1:]])
