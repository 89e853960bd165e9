"""Picks the main model and the digest model from the settings."""

from dataclasses import replace

from minikit.host.limits import require_price
from minikit.host.settings import Settings
from minikit.models.catalogue import Model, default_digest_model, default_model, resolve_model
from typedefs import Ask, Emit, ModelOptions, SetupError


def choose_models(settings: Settings, attended: bool) -> tuple[Model, Model]:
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
    return main, side_model(digest_name, main, settings)


async def prepare_models(
    models: tuple[Model, Model], settings: Settings, emit: Emit, ask: Ask | None
) -> tuple[Model, Model]:
    """The same models, once whatever is slow to find out about them is known."""
    return models


def side_model(name: str, main: Model, settings: Settings) -> Model:
    """A model for digests, a sub-agent or a command."""
    if name == main.name:
        return main
    own = ModelOptions(**settings.model_tables.get(name, {}))
    if own.base_url is None and _lives_beside(name, main, settings):
        key = own.api_key_env or main.options.api_key_env
        own = replace(own, base_url=main.options.base_url, api_key_env=key)
    model = resolve_model(name, own, settings.environ)
    require_price(model, settings)
    return model


def _lives_beside(name: str, main: Model, settings: Settings) -> bool:
    """Whether a model is reached as the main one is: same provider, or none that can be told."""
    try:
        return resolve_model(name, ModelOptions(), settings.environ).provider == main.provider
    except SetupError:
        return True
