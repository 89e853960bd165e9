"""The program that runs a task's check.py in the sandbox, which imports it as `checks`.

It uses only the standard library. The agent's code runs in child processes, which are told what to
do and never what should come of it, so they can neither end the check nor learn its answers.
"""

import ctypes
import os
import subprocess
import sys
from ast import literal_eval

PR_SET_DUMPABLE = 4

# Its imports come before the project is on the path, and what the project prints is kept apart.
CHILD = """
import io, sys
sys.path.insert(0, "")
report, names, shown = sys.stdout, {}, []
sys.displayhook = lambda value: value is None or shown[-1].append(repr(value))
for source in sys.argv[1:]:
    sys.stdout = io.StringIO()
    shown.append([])
    try:
        exec(compile(source, "<example>", "single"), names)
    except Exception as error:
        shown[-1] = ["raises " + type(error).__name__]
        print(source, "->", repr(error), file=sys.stderr)
print("\\n" + ascii(["\\n".join(lines) for lines in shown]), file=report)
"""


def expect(actual: object, wanted: object, what: str = "The result") -> None:
    if actual != wanted:
        sys.exit(f"{what}: expected {wanted!r}, got {actual!r}")


def read(path: str) -> str:
    """A file's text, without the white space around it."""
    if not os.path.isfile(path):
        sys.exit(f"There is no file {path}")
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read().strip()


def run(command: str, code: int = 0) -> str:
    """What a shell command prints, without the white space around it. It must exit with `code`."""
    done = subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE)
    expect(done.returncode, code, f"The exit code of {command}")
    return done.stdout.decode(errors="replace").strip()


def examples(text: str) -> None:
    """Lines of `>>> statement`, each followed by its value, by `raises Name`, or by nothing."""
    cases = [part.partition("\n") for part in ("\n" + text).split("\n>>> ")[1:]]
    if not cases:
        sys.exit("examples() was given no line that starts with >>>")
    command = [sys.executable, "-I", "-S", "-B", "-c", CHILD, *(case[0] for case in cases)]
    output = subprocess.run(command, stdout=subprocess.PIPE).stdout.decode(errors="replace")
    shown = _value(output.strip().rpartition("\n")[2])
    if not isinstance(shown, list) or len(shown) != len(cases):
        sys.exit("The program ended before the examples had run")
    for (source, _, wanted), actual in zip(cases, shown, strict=True):
        expect(_value(actual), _value(wanted.strip()), source)


def _value(text: str) -> object:
    """Literals are compared as values, so that 2 is 2.0 and a dict may come in any order."""
    try:
        return literal_eval(text)
    except (ValueError, SyntaxError):
        return text.encode()  # as bytes, to differ from the string that it spells


def main(path: str) -> None:
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # no child may read or change our memory
    source = read(path)
    os.unlink(path)
    sys.modules["checks"] = sys.modules[__name__]
    exec(compile(source, "check.py", "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    main(sys.argv[1])
