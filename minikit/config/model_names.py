"""The names by which a user may choose a model: Claude Code's aliases, and the catalogue's."""

import json
from functools import cache

from minikit.config.settings import Settings
from minikit.models.catalogue import CATALOGUE_FILE, litellm_folder
from minikit.models.model import PROVIDERS, first_set
from typedefs import Json

ALIASES = {"sonnet": "claude-sonnet-5-5", "opus": "claude-opus-5-5", "haiku": "claude-haiku-5-5"}
# The catalogue has thousands more, which are mostly these again at a reseller.
SUGGESTED_PROVIDERS = ("anthropic", "openai", "gemini")


def full_name(name: str, settings: Settings) -> str:
    """What an alias stands for. A server or a table of the user's own keeps the name as typed."""
    if name not in ALIASES or settings.base_url or name in settings.model_tables:
        return name
    environ, anthropic = settings.environ, PROVIDERS["anthropic"]
    has_anthropic = first_set((*anthropic.keys, *anthropic.urls), environ)
    if first_set(PROVIDERS["openai"].urls, environ) and not has_anthropic:
        return name
    return environ.get(f"ANTHROPIC_DEFAULT_{name.upper()}_MODEL") or ALIASES[name]


@cache
def suggested_names() -> tuple[str, ...]:
    """The first call reads the whole catalogue, so make it in a thread."""
    # Without a hook in Python, the parser would hold up every other thread until it had finished.
    text = (litellm_folder() / CATALOGUE_FILE).read_bytes()
    catalogue = json.loads(text, object_hook=_as_verdict)
    listed = (name for name in catalogue if catalogue[name] is True and not name.startswith("ft:"))
    return (*ALIASES, *sorted(listed), "local")


def _as_verdict(facts: Json) -> Json | bool:
    """A model's entry becomes whether to suggest it. Any other object is kept."""
    if "litellm_provider" not in facts:
        return facts
    return (
        facts["litellm_provider"] in SUGGESTED_PROVIDERS
        and facts.get("mode") in ("chat", "responses")
        and bool(facts.get("supports_function_calling"))
    )
