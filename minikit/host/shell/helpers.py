"""Starts some of our own modules as a small, separate Python process."""

import importlib.util
import marshal
import os
import sys
import tempfile
from typing import Any

BOOTSTRAP = """# mini-agent
import marshal, sys
with open(int(sys.argv[1]), "rb") as file:
    modules = marshal.load(file)
while modules:
    name, code = modules.pop(0)
    sys.modules[name] = module = type(sys)(name)
    package, _, last = name.rpartition(".")
    setattr(sys.modules.setdefault(package, type(sys)(package)), last, module)
    exec(code, vars(module))
module.main()
"""
PIPE_BYTES = 16_384  # what a pipe holds on any system


class Helper:
    """Its code is fixed when this is made, since the project may hold our venv or our source."""

    def __init__(self, *modules: str) -> None:
        """Each may import those before it. The last has a `main`."""
        self._python = os.path.realpath(sys.executable)
        self._code = marshal.dumps([(name, _code_of(name)) for name in modules])

    def prepare(self) -> tuple[list[str], int]:
        """A command line, and a descriptor for the caller to pass to it and then close."""
        if len(self._code) <= PIPE_BYTES:  # so neither a full disk nor `ulimit -f` can stop it
            descriptor, writer = os.pipe()
            with open(writer, "wb") as pipe:
                pipe.write(self._code)
        else:
            descriptor = nameless_file(self._code)
        return [self._python, "-I", "-S", "-c", BOOTSTRAP, str(descriptor)], descriptor


def nameless_file(data: bytes) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("mini-agent")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(data)
        file.seek(0)
    return descriptor


def _code_of(module: str) -> object:
    spec: Any = importlib.util.find_spec(module)
    return spec.loader.get_code(module)
