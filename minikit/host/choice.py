"""Picks the main model and the digest model from the settings."""

from dataclasses import replace

from minikit.host.limits import require_price
from minikit.host.settings import Settings
from minikit.models.catalogue import Model, default_digest_model, default_model, resolve_model
from typedefs import ModelOptions, SetupError


def choose_models(settings: Settings) -> tuple[Model, Model]:
    name = settings.model or default_model(settings.environ)
    if name is None:
        raise SetupError(
            "No model to use. Set ANTHROPIC_API_KEY, OPENAI_API_KEY or GEMINI_API_KEY, "
            "or name one with --model (and --base-url, for a server of your own)."
        )
    options = settings.main_model_options(name)
    main = resolve_model(name, options, settings.environ)
    require_price(main, settings)
    digest_name = settings.digest_model or default_digest_model(main)
    if digest_name == name:
        return main, main
    own = ModelOptions(**settings.model_tables.get(digest_name, {}))
    if own.base_url is None and _lives_beside(digest_name, main, settings):
        key = own.api_key_env or options.api_key_env
        own = replace(own, base_url=options.base_url, api_key_env=key)
    digest = resolve_model(digest_name, own, settings.environ)
    require_price(digest, settings)
    return main, digest


def _lives_beside(name: str, main: Model, settings: Settings) -> bool:
    """Whether a model is reached as the main one is: same provider, or none that can be told."""
    try:
        return resolve_model(name, ModelOptions(), settings.environ).provider == main.provider
    except SetupError:
        return True
