"""Tells the model when its edit leaves a file unparsable. Nothing in the file is run."""

import ast
import json
import warnings
from collections.abc import Callable
from pathlib import Path

from minikit.common.encoding import with_lf

MAX_CHARS = 1_000_000
MAX_YAML_CHARS = 200_000  # its parser is far slower than the others
MAX_FAULT_CHARS = 300


def warning(path: Path, before: str, after: str) -> str:
    """A file that did not parse before may be a template or a dialect, so it gets no warning."""
    if path.suffix.lower() not in _LANGUAGES:
        return ""
    language, find_fault = _LANGUAGES[path.suffix.lower()]
    if max(len(before), len(after)) > (MAX_YAML_CHARS if language == "YAML" else MAX_CHARS):
        return ""
    try:
        fault = find_fault(with_lf(after))
        if not fault or find_fault(with_lf(before)):
            return ""
    except (RecursionError, MemoryError, ValueError):  # too deep to tell, or not valid Unicode
        return ""
    return f"\nWarning: the file no longer parses as {language}: {fault[:MAX_FAULT_CHARS]}"


def _python(text: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # or an odd escape is printed on the screen
            ast.parse(text)
    except SyntaxError as error:
        return f"{error.msg} (at line {error.lineno})" if error.lineno else error.msg
    return ""


def _json(text: str) -> str:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return f"{error.msg} (at line {error.lineno}, column {error.colno})"
    return ""


def _toml(text: str) -> str:
    import tomllib

    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        return str(error).replace("end of document", f"line {len(text.splitlines())}, the end")
    return ""


def _yaml(text: str) -> str:
    import yaml

    try:
        # Composing builds no values, so an application's own tags, such as !Ref, are no fault.
        list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        where = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        return f"{error.problem}{where}"
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        return f"{error.reason} (at line {line})"
    return ""


_LANGUAGES: dict[str, tuple[str, Callable[[str], str]]] = {
    ".py": ("Python", _python),
    ".pyi": ("Python", _python),
    ".json": ("JSON", _json),
    ".ipynb": ("JSON", _json),
    ".toml": ("TOML", _toml),
    ".yaml": ("YAML", _yaml),
    ".yml": ("YAML", _yaml),
}
