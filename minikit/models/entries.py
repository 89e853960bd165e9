"""Finds a model's entry in the catalogue that litellm ships, or one that can stand in for it."""

import json
import mmap
import re
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from minikit.models.model import SYNONYMS, dearer_above
from typedefs import Json, SetupError

CATALOGUE_FILE = "model_prices_and_context_window_backup.json"
USUAL_ENTRY_BYTES = 32_000
# OpenRouter's names for makers, where they are not litellm's.
MAKERS = {
    "google": "gemini",
    "mistralai": "mistral",
    "moonshotai": "moonshot",
    "qwen": "dashscope",
    "x-ai": "xai",
    "z-ai": "zai",
}


class Release(NamedTuple):
    """A name in three parts, such as `gpt-`, 6.2 and `-sol`."""

    family: str
    version: float  # a decimal, since grok-4.20 came before grok-4.3
    variant: str


def facts_of(provider: str, id: str) -> Json:
    """The model's own entry, or else its maker's or its nearest relative's, without prices."""
    if facts := _listed(provider, id):
        return facts
    if provider == "openrouter":
        maker, _, name = id.removeprefix("~").partition(":")[0].partition("/")
        name = name.replace(".", "-") if maker == "anthropic" else name
        facts = facts_of(MAKERS.get(maker, maker), name) if name else {}
        return facts and _without_prices(facts) | {"litellm_provider": provider}
    for relative in _relatives(provider, id):
        facts = _listed(provider, relative)
        if facts.get("mode") in ("chat", "responses"):
            return _without_prices(facts) | {"takes_after": relative}
    return {}


def listed_provider(facts: Json) -> str | None:
    # The catalogue divides some providers, as in vertex_ai-language-models.
    provider: str = facts.get("litellm_provider", "")
    provider = "vertex_ai" if provider.startswith("vertex_ai") else provider
    return SYNONYMS.get(provider, provider) or None


def _listed(provider: str, id: str) -> Json:
    # These two have their models under bare names, and a search that fails reads the whole file.
    is_bare = provider in ("anthropic", "openai")
    for name in (id, f"{provider}/{id}") if is_bare else (f"{provider}/{id}", id):
        facts = find_entry(name)
        if facts and (name != id or listed_provider(facts) == provider):
            return facts
    return {}


def _without_prices(facts: Json) -> Json:
    kept = {name: value for name, value in facts.items() if not re.search("cost|pricing", name)}
    return kept | {"dearer_above": dearer_above(facts)}


def _release(id: str) -> Release | None:
    undated = re.sub(r"[-@]20\d\d-?\d\d-?\d\d", "", id)
    parts = re.fullmatch(r"(\D+)(\d\d?)(?:[.-](\d\d?))?([-:@].*)?", undated)
    if parts is None:
        return None
    return Release(parts[1], float(f"{parts[2]}.{parts[3] or 0}"), parts[4] or "")


def _relatives(provider: str, id: str) -> list[str]:
    """The names in the model's family that are no newer than it, the nearest first."""
    wanted = _release(id)
    if wanted is None:
        return []
    text = (litellm_folder() / CATALOGUE_FILE).read_text(encoding="utf-8")
    key = rf'"(?:{re.escape(provider)}/)?({re.escape(wanted.family)}\d[^"]*)"\s*:\s*{{'
    family = {name: found for name in re.findall(key, text) if (found := _release(name))}
    # An old version with a strange ending, such as gpt-4-local, is somebody's own model.
    is_newest = all(release.version <= wanted.version for release in family.values())
    ranked = [
        (release.variant != wanted.variant, -release.version, len(name), name)
        for name, release in family.items()
        if is_newest or (release.variant == wanted.variant and release.version <= wanted.version)
    ]
    return [name for *_, name in sorted(ranked)]


def litellm_folder() -> Path:
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise SetupError("litellm is not installed, and its catalogue is needed. Reinstall.")
    return Path(spec.origin).parent


def find_entry(name: str, path: Path | None = None) -> Json:
    """The entry of exactly this name, with an alias followed. Empty if there is none."""
    path = path or litellm_folder() / CATALOGUE_FILE
    entry = {} if name == "sample_spec" else _read_entry(name, path)
    return dict(_read_entry(entry["alias_of"], path) if "alias_of" in entry else entry)


@lru_cache(maxsize=64)  # start-up asks about the same few names many times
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
