"""Looks models up in the catalogue that litellm ships, without importing litellm."""

import json
import mmap
from importlib.util import find_spec
from pathlib import Path

from typedefs import Json, SetupError

CATALOGUE_FILE = "model_prices_and_context_window_backup.json"
NOT_MODELS = ("sample_spec", "fallback_generalizations")


def litellm_folder() -> Path:
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise SetupError("litellm is not installed, and its catalogue is needed. Reinstall.")
    return Path(spec.origin).parent


def find_entry(name: str, path: Path | None = None) -> Json:
    """The entry of exactly this name, with an alias followed. Empty if there is none."""
    path = path or litellm_folder() / CATALOGUE_FILE
    entry = {} if name in NOT_MODELS else _read_entry(name, path)
    return _read_entry(entry["alias_of"], path) if "alias_of" in entry else entry


def _read_entry(name: str, path: Path) -> Json:
    # Parsing all 5 MB would take longer than the rest of start-up. In the usual layout an entry
    # opens and closes on lines indented by four spaces, so a search finds it.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        if text[:7] == b'{\n    "':
            key = b"\n    %s: " % json.dumps(name).encode()
            start = text.find(key)
            if start < 0:
                return {}
            end = text.find(b"\n    }", start) + len(b"\n    }")
            try:
                return dict(json.loads(text[start + len(key) : end]))
            except ValueError:
                pass  # not the usual layout after all
        return dict(json.loads(text[:]).get(name, {}))
