"""Gives a copy its original's path, for programs outside the sandbox too.

As a script it mounts the copy there and runs a command. It then has only the standard library.
"""

import os
import sys
from functools import lru_cache

CLONE_NEWNS, CLONE_NEWUSER = 1 << 17, 1 << 28
MS_BIND, MS_REC, MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18
IGNORED_BY_PYTHON = (13, 25)  # SIGPIPE and SIGXFSZ


@lru_cache(64)
def launcher(original: str, copy: str) -> tuple[str, ...]:
    """What goes before a command. It is empty if there is no copy, or nothing works. It blocks."""
    if original == copy:
        return ()
    import subprocess

    # AppArmor may allow bubblewrap what it does not allow Python.
    bwrap = (
        "/usr/bin/bwrap",
        "--dev-bind",
        "/",
        "/",
        "--bind",
        copy,
        original,
        "--chdir",
        original,
    )
    for words in ((sys.executable, "-I", "-S", __file__, original, copy), bwrap):
        if os.path.exists(words[0]) and os.path.isdir(original):
            trial = subprocess.run([*words, "/bin/sh", "-c", ":"], env={}, capture_output=True)
            if trial.returncode == 0:
                return words
    return ()


def main(original: str, copy: str, *command: str) -> None:
    import ctypes
    import signal

    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()

    def check(result: int) -> None:
        if result < 0:
            raise OSError(os.strerror(ctypes.get_errno()))

    check(libc.unshare(CLONE_NEWNS | (CLONE_NEWUSER if user else 0)))
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items() if user else ():
        with open(f"/proc/self/{name}", "wb") as file:
            file.write(text.encode())
    check(libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None))
    check(libc.mount(os.fsencode(copy), os.fsencode(original), None, MS_BIND | MS_REC, None))
    os.chdir(original)
    for number in IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, os.environ | {"PWD": original})


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, AttributeError) as error:  # the second, where there is no `unshare`
        sys.exit(f"The copy cannot take its project's path: {error}")
