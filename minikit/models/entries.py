"""Looks models up in the catalogue that litellm ships, without importing litellm."""

import json
import mmap
import re
from importlib.util import find_spec
from pathlib import Path

from typedefs import Json, SetupError

CATALOGUE_FILE = "model_prices_and_context_window_backup.json"
USUAL_ENTRY_BYTES = 32_000


def litellm_folder() -> Path:
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise SetupError("litellm is not installed, and its catalogue is needed. Reinstall.")
    return Path(spec.origin).parent


def find_entry(name: str, path: Path | None = None) -> Json:
    """The entry of exactly this name, with an alias followed. Empty if there is none."""
    path = path or litellm_folder() / CATALOGUE_FILE
    entry = {} if name == "sample_spec" else _read_entry(name, path)
    return _read_entry(entry["alias_of"], path) if "alias_of" in entry else entry


def _read_entry(name: str, path: Path) -> Json:
    # Parsing all 5 MB would take longer than the rest of start-up, so search for the one entry.
    # The search cannot go by indentation, which is uneven in the file as shipped.
    key = re.compile(re.escape(json.dumps(name).encode()) + rb"\s*:\s*(?={)")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = 0
        while match := key.search(text, end):
            end = match.end()
            try:
                nearby = text[end : end + USUAL_ENTRY_BYTES].decode(errors="replace")
                entry: Json = json.JSONDecoder().raw_decode(nearby)[0]
            except ValueError:
                entry = json.loads(text[:]).get(name, {})
            if "litellm_provider" in entry or "alias_of" in entry:  # not a field of the same name
                return entry
    return {}
