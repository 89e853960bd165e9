"""Turns a model's name, the user's options and the environment into a Model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from urllib.parse import urlsplit

from minikit.models.entries import (
    facts_of,
    find_entry,
    listed_provider,
    litellm_folder,
)
from minikit.models.headers import checked_headers, headers_in
from minikit.models.local.weights import find_weights, is_local, trained_window
from minikit.models.model import (
    OTHER_KEYS,
    PROVIDERS,
    SYNONYMS,
    Api,
    Model,
    find_provider,
    first_set,
)
from typedefs import EFFORTS, Json, ModelOptions, SetupError

UNKNOWN_WINDOW = 32_768
UNKNOWN_CLAUDE_WINDOW = 200_000
# Memory is taken for the whole window, and a processor is slow to read a longer prompt.
EMBEDDED_WINDOW = 16_384
# Models allow more, but what is set aside for the reply is lost to the conversation.
USUAL_OUTPUT_TOKENS = 32_000


def default_model(environ: Mapping[str, str]) -> str | None:
    usable = (provider for provider in PROVIDERS.values() if first_set(provider.keys, environ))
    return next((provider.default for provider in usable if provider.default), None)


def default_digest_model(model: Model) -> str:
    listed = model.facts.get("litellm_provider") == model.provider
    if model.base_url and not listed:
        return model.name
    return find_provider(model.provider).digest or model.name


def provider_key_names(environ: Mapping[str, str]) -> set[str]:
    known = {name for provider in PROVIDERS.values() for name in provider.keys}
    return {name for name in known.union(OTHER_KEYS) if name in environ}


def implies_provider(name: str) -> bool:
    """Whether the name alone says who serves the model."""
    return is_local(name) or _identify(name, has_base_url=False)[0] is not None


def resolve_model(name: str, options: ModelOptions, environ: Mapping[str, str]) -> Model:
    route = environ.get("MINI_AGENT_ROUTE") or "direct"
    if route not in ("direct", "litellm"):
        raise SetupError(f"MINI_AGENT_ROUTE is {route!r}. Set it to litellm, or unset it.")
    if options.effort not in (None, *EFFORTS):
        raise SetupError(f"Unknown effort {options.effort!r}. Use one of: {', '.join(EFFORTS)}.")
    # With a base URL, `local` is just what somebody's server calls its model.
    if is_local(name) and not options.base_url:
        return _embedded(name, options, environ)

    named_provider, id, facts = _identify(name, has_base_url=bool(options.base_url))
    if (
        named_provider == "vertex_ai"
        and name.startswith("gemini-")
        and first_set(PROVIDERS["gemini"].keys, environ)
    ):
        named_provider, facts = "gemini", facts_of("gemini", id)
    provider = named_provider or _provider_of_server(name, options, environ)
    base_url = _base_url(provider, options, environ)
    # --base-url with a name of no provider's is somebody else's server: it gets no provider's key.
    foreign = named_provider is None and bool(options.base_url)
    key_name, key = _key(name, provider, options, environ, foreign=foreign, own=not base_url)
    if provider == "vertex_ai" and not base_url:
        _require_google_auth(name)
    headers = checked_headers({} if foreign else headers_in(environ, provider), "the environment")
    headers |= checked_headers(options.headers or {}, f"the table of {name}")

    claude = "claude" in id.lower()
    window = options.context_window or facts.get("max_input_tokens")
    window = int(window or (UNKNOWN_CLAUDE_WINDOW if claude else UNKNOWN_WINDOW))
    vision = bool(facts.get("supports_vision", claude))
    api = _api(provider, id, facts, base_url)
    if options.tool_calling is False and api != "chat":
        raise SetupError(f"{name} has tool calling. Remove tool_calling from its table.")
    return Model(
        name=name,
        provider=provider,
        id=id,
        api=api,
        direct=route == "direct" and provider in ("anthropic", "openai", "openrouter"),
        window=window,
        max_output_tokens=options.max_output_tokens or _output_limit(facts, window, options.effort),
        vision=vision if options.vision is None else options.vision,
        options=options,
        base_url=base_url,
        key_name=key_name,
        key=key,
        facts=facts,
        environ=environ,
        tool_calling=options.tool_calling is not False,
        headers=headers,
    )


def with_window(model: Model, window: int) -> Model:
    limit = _output_limit(model.facts, window, model.options.effort)
    return replace(model, window=window, max_output_tokens=model.options.max_output_tokens or limit)


def _embedded(name: str, options: ModelOptions, environ: Mapping[str, str]) -> Model:
    """Until its weights are on disk, its window is a guess."""
    weights = find_weights(name, environ)
    trained = trained_window(weights) if weights else EMBEDDED_WINDOW
    window = options.context_window or min(trained, EMBEDDED_WINDOW)
    return Model(
        name=name,
        provider="local",
        id=weights.stem if weights else name,
        api="chat",
        direct=True,
        window=window,
        max_output_tokens=options.max_output_tokens or _output_limit({}, window, None),
        vision=False,
        options=replace(options, input_price=0, output_price=0),
        base_url=None,
        key_name="",
        key="",
        facts={},
        environ=environ,
        tool_calling=False,
        weights=weights,
    )


def _identify(name: str, has_base_url: bool) -> tuple[str | None, str, Json]:
    """The provider that the name implies, its own name for the model, and the catalogue's entry."""
    prefix, slash, rest = name.partition("/")
    if not (rest if slash else name).strip():
        raise SetupError(f"{name!r} names no model. Pass one with --model, such as gpt-6.2-sol.")
    if not slash:
        facts = find_entry(name)
        provider = listed_provider(facts) or _guessed_provider(name)
        if has_base_url and provider not in ("anthropic", "openai"):
            provider = None
        return provider, name, facts or (facts_of(provider, name) if provider else {})

    provider = SYNONYMS.get(prefix, prefix)
    if provider == "ollama_chat":
        # Ollama's window is whatever we ask for, and its models cost nothing to run.
        return provider, rest, {}
    facts = (find_entry(name) if prefix != provider else {}) or facts_of(provider, rest)
    # On a server of one's own, a name like `nvidia/nemotron` gives the maker, not a provider.
    litellm_has_it = prefix.isidentifier() and (litellm_folder() / "llms" / prefix).is_dir()
    if provider in PROVIDERS or facts or (litellm_has_it and not has_base_url):
        return provider, rest, facts
    return None, name, {}


def _guessed_provider(name: str) -> str | None:
    """For models newer than the catalogue."""
    if re.match(r"claude-[a-z]+-\d", name):
        return "anthropic"
    if re.match(r"gemini-\d", name):
        return "vertex_ai"  # as the catalogue has every bare name of Gemini's
    return "openai" if re.match(r"gpt-\d", name) else None


def _require_google_auth(name: str) -> None:
    if not (find_spec("google") and find_spec("google.auth")):
        other = ", or set GEMINI_API_KEY" if name.startswith("gemini-") else ""
        raise SetupError(
            f"{name} is served by Vertex AI, which needs Google's library. Install "
            f"'litellm[google]' in mini-agent's environment{other}."
        )


def _provider_of_server(name: str, options: ModelOptions, environ: Mapping[str, str]) -> str:
    if options.base_url or first_set(PROVIDERS["openai"].urls, environ):
        return "openai"
    if first_set(PROVIDERS["anthropic"].urls, environ):
        return "anthropic"
    raise SetupError(
        f"Cannot tell which provider serves the model {name!r}. Put the provider first, as in "
        "gemini/NAME or ollama_chat/NAME, or give a server with --base-url."
    )


def _base_url(provider: str, options: ModelOptions, environ: Mapping[str, str]) -> str | None:
    """The user's base URL, ending in the API's version where it has one."""
    known = find_provider(provider)
    variable = None if options.base_url else first_set(known.urls, environ)
    url = environ[variable] if variable else options.base_url
    if not url:
        return None
    url = re.sub(r"(/chat/completions|/responses|/messages)?/*$", "", url.strip())
    if not _is_web_address(url):
        raise SetupError(
            f"{variable or 'The base URL'} is not valid. Give an address that starts with http:// "
            "or https:// and has no query, such as http://localhost:8080/v1."
        )
    if provider in ("anthropic", "ollama_chat"):
        url = url.removesuffix("/v1")
    versioned = provider != "anthropic" and re.search(r"/v\d", urlsplit(url).path)
    return url if versioned or not known.version else f"{url}/{known.version}"


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        located = parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(located) and parts.scheme in ("http", "https") and not re.search(r"[\s?#]", url)


def _key(
    name: str,
    provider: str,
    options: ModelOptions,
    environ: Mapping[str, str],
    *,
    foreign: bool,
    own: bool,
) -> tuple[str, str]:
    """The name of the key's variable and its value. `own` is for the provider's own server."""
    known = find_provider(provider)
    names = (options.api_key_env,) if options.api_key_env else () if foreign else known.keys
    variable = first_set(names, environ)
    if variable is None:
        if options.api_key_env or (own and known.needs_key):
            raise SetupError(f"The model {name} needs a key. Set {names[0]}, or choose another.")
        return (names[0] if names else ""), ""
    key = environ[variable].strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{variable} holds characters that no key has. Copy the key again.")
    return variable, key


def _api(provider: str, id: str, facts: Json, base_url: str | None) -> Api:
    resold_claude = provider in ("bedrock", "vertex_ai", "azure_ai") and "claude" in id
    if provider == "anthropic" or resold_claude:
        return "anthropic"
    if provider == "azure" and "/v1/responses" in facts.get("supported_endpoints", []):
        return "responses" if facts.get("supports_reasoning") else "chat"
    if provider != "openai":
        return "chat"
    if facts.get("litellm_provider") == "openai":
        offered = "/v1/responses" in facts.get("supported_endpoints", ["/v1/responses"])
        reasons = offered and facts.get("supports_reasoning")
        return "responses" if reasons or facts.get("mode") == "responses" else "chat"
    return "responses" if base_url is None and not id.startswith("ft:") else "chat"


def _output_limit(facts: Json, window: int, effort: str | None) -> int:
    usual = USUAL_OUTPUT_TOKENS * (2 if effort in ("xhigh", "max") else 1)
    return max(1, min(int(facts.get("max_output_tokens") or usual), usual, window // 4))
