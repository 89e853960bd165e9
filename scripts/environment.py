"""Makes .venv from the lock files, unless it is up to date. Usage: environment.py run|dev|EXTRA"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
# llama.cpp's support for images is not used, and would make the build much longer.
CMAKE_ARGS = "-DLLAVA_BUILD=OFF"


def step(*command: object, cure: str) -> None:
    # The caller's stdin may be a prompt, and its stdout is for the answer alone.
    words = [str(word) for word in command]
    if subprocess.call(words, stdin=subprocess.DEVNULL, stdout=sys.stderr, cwd=ROOT):
        sys.exit(f"mini-agent: could not set up {VENV}. {cure}")


def install(*arguments: str, compiles: bool = False) -> None:
    # Only when verbose does pip pass on a build's steps.
    volume = "--verbose" if compiles else "--quiet"
    pip = (PYTHON, "-I", "-m", "pip", "install", volume, "--disable-pip-version-check")
    step(*pip, *arguments, cure="Mend what pip reports above, then run this again.")


def main(purpose: str) -> None:
    locks = {"run": ["requirements.txt"], "dev": ["locks/dev.txt"]}.get(
        purpose, ["requirements.txt", f"locks/{purpose}.txt"]
    )
    inputs = b"".join((ROOT / name).read_bytes() for name in (*locks, "pyproject.toml"))
    wanted = hashlib.sha256(inputs + bytes(ROOT)).hexdigest()
    stamp = VENV / f"{purpose}.stamp"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    time = "some minutes" if purpose == "local" else "a minute"
    print(f"Setting up {VENV} from {locks[-1]}; this takes {time}.", file=sys.stderr)
    os.environ["CMAKE_ARGS"] = f"{CMAKE_ARGS} {os.environ.get('CMAKE_ARGS', '')}"
    with (ROOT / ".venv.lock").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        if not (PYTHON.exists() and (VENV / "bin" / "pip").exists()):
            shutil.rmtree(VENV, ignore_errors=True)
            cure = "On Debian and Ubuntu, install the package python3-venv."
            step(sys.executable, "-I", "-m", "venv", VENV, cure=cure)
        for lock in locks:
            compiles = lock == "locks/local.txt"
            install("--require-hashes", "--no-deps", f"--requirement={lock}", compiles=compiles)
        if purpose == "dev":
            install("--no-deps", "--no-build-isolation", "--editable", ".")
        stamp.write_text(wanted)


if __name__ == "__main__":
    main(sys.argv[1])
