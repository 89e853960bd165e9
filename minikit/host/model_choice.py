"""Picks the main model and the digest model from the settings, and gets them ready."""

import asyncio
from dataclasses import replace

from minikit.common.checkout import may_install
from minikit.common.text import did_you_mean
from minikit.config.model_names import ALIASES, full_name, suggested_names
from minikit.config.settings import Settings
from minikit.models.catalogue import (
    default_digest_model,
    default_model,
    implies_provider,
    resolve_model,
)
from minikit.models.discovery import discover
from minikit.models.local.weights import DEFAULT, FALLBACK, is_local
from minikit.models.model import PROVIDERS, Model, first_set
from typedefs import EFFORTS, Ask, Emit, ModelOptions, Notice, Question, SetupError

NO_MODEL = (
    "No model to use. Set ANTHROPIC_API_KEY, OPENAI_API_KEY or GEMINI_API_KEY, or name one with "
    "--model (and --base-url, for a server of your own). --model local needs no key: it "
    "downloads a small model and runs it here."
)
OFFER = (
    "No API key is set. Download a small model and run it on this machine? It is "
    f"{DEFAULT.repo} (2.5 GB), or failing that {FALLBACK.repo} (3.4 GB)."
)


class Models:
    """One agent's models. Choosing them checks the set-up, and `prepare` does the slow part."""

    def __init__(self, settings: Settings, emit: Emit, ask: Ask | None) -> None:
        self._settings = settings
        self._emit = emit
        self._ask = ask
        self._told_of: set[str] = set()
        self.main, self.digest = choose_models(settings, attended=ask is not None)

    async def prepare(self) -> None:
        await self._adopt((self.main, self.digest), self._settings)

    async def change(self, name: str | None, effort: str | None) -> None:
        """Raises SetupError, and then nothing has changed."""
        settings = replace(self._settings, model=name or self.main.name)
        if effort is not None:
            if effort not in EFFORTS:
                raise SetupError(f"The effort is one of {', '.join(EFFORTS)}, not {effort!r}.")
            settings = replace(settings, effort=effort, overridden=settings.overridden | {"effort"})
        try:
            main, digest = choose_models(settings, attended=self._ask is not None)
            if main.name != self._settings.model:
                require_chosen_provider(main, self.main)
        except SetupError as error:
            if name is None or name in ALIASES or implies_provider(name):
                raise
            raise SetupError(f"{error}{await self._suggestion(name)}") from error
        await self._adopt((main, digest), settings)
        self._settings = replace(settings, model=self._settings.model)
        if name and not self._is_known(main):
            hint = await self._suggestion(name)
            self._emit(Notice(f"{main.name} is not a known model, and is used as typed.{hint}"))

    def _is_known(self, model: Model) -> bool:
        is_users = model.name == self._settings.model or model.name in self._settings.model_tables
        return bool(model.facts) or is_users or model.provider in ("local", "ollama_chat")

    async def _suggestion(self, name: str) -> str:
        if name in ALIASES:  # which only a server of the user's own is sent
            return f" Did you mean {ALIASES[name]}?"
        names = await asyncio.to_thread(suggested_names)
        return did_you_mean(name, [*self._settings.model_tables, *names])

    def named(self, name: str | None, usual: Model) -> Model:
        """For the `model` of an agent's or a command's file, which may be Claude Code's alias."""
        if name == "haiku":
            return self.digest
        if name in ALIASES and self.main.facts.get("litellm_provider") == "anthropic":
            name = ALIASES[name]
        if name is None or name == "inherit" or name in ALIASES:
            return usual
        try:
            model = side_model(name, self.main, self._settings)
        except SetupError as error:
            self._emit(Notice(f"Using {usual.name} in place of {name}. {error}"))
            return usual
        self._tell_of_relative(model)
        return model

    async def _adopt(self, models: tuple[Model, Model], settings: Settings) -> None:
        self.main, self.digest = await prepare_models(models, settings, self._emit, self._ask)
        for model in (self.main, self.digest):
            self._tell_of_relative(model)

    def _tell_of_relative(self, model: Model) -> None:
        if model.takes_after and model.name not in self._told_of:
            self._told_of.add(model.name)
            price = "" if model.priced else " Its price is unknown."
            text = f"{model.name} is not in the catalogue, so it takes after {model.takes_after}."
            self._emit(Notice(text + price))


def choose_models(settings: Settings, attended: bool) -> tuple[Model, Model]:
    name = settings.model or _anthropic_model(settings) or default_model(settings.environ)
    if name is None:
        if not attended or settings.base_url:
            raise SetupError(NO_MODEL)
        name = "local"  # prepare_models makes the offer
    name = full_name(name, settings)
    options = settings.main_model_options(name)
    main = resolve_model(name, options, settings.environ)
    require_price(main, settings)
    digest_name = settings.digest_model or default_digest_model(main)
    if not options.base_url:
        digest_name = full_name(digest_name, settings)
    return main, side_model(digest_name, main, settings)


def _anthropic_model(settings: Settings) -> str | None:
    """Claude Code's variable, which names a model at Anthropic's server or at its stand-in."""
    name, anthropic = settings.environ.get("ANTHROPIC_MODEL", "").strip(), PROVIDERS["anthropic"]
    if not name or not first_set((*anthropic.keys, *anthropic.urls), settings.environ):
        return None
    name = name.removesuffix("[1m]")  # Claude Code's way to ask for the whole window
    is_clear = name in ALIASES or name in settings.model_tables or name.startswith("claude-")
    return name if is_clear else f"anthropic/{name}"


async def prepare_models(
    models: tuple[Model, Model], settings: Settings, emit: Emit, ask: Ask | None
) -> tuple[Model, Model]:
    """The same models, once whatever is slow to find out about them is known."""
    main, digest = models
    is_offer = main.is_embedded and settings.model is None
    if is_offer and ask:
        await _offer(main, settings, ask)
    ready = await _prepare(main, settings, emit, None if is_offer else ask)
    return ready, ready if digest is main else await _prepare(digest, settings, emit, ask)


async def _offer(model: Model, settings: Settings, ask: Ask) -> None:
    """Comes before any use of the network, which is why the sizes are not looked up."""
    from minikit.models.local import setup

    has_engine = setup.has_engine(settings.environ)
    if not has_engine and not may_install(settings.environ):
        raise SetupError(f"{NO_MODEL} {setup.GET_ENGINE}")
    if model.weights and has_engine:
        return
    text = "No API key is set. Use the local model?" if model.weights else OFFER
    detail = "" if has_engine else f"This will also {setup.BUILD}."
    if not (await ask(Question("download", text, detail))).approved:
        raise SetupError(NO_MODEL)


async def _prepare(model: Model, settings: Settings, emit: Emit, ask: Ask | None) -> Model:
    if not model.is_embedded:
        return await discover(model)
    from minikit.models.local.setup import Setup

    await Setup(settings.environ, emit, ask).ready(model.name)
    ready = resolve_model(model.name, model.options, settings.environ)
    if model.name == "local" and ready.weights == FALLBACK.on_disk(settings.environ):
        better = f"--model local/{DEFAULT.repo}"
        emit(Notice(f"local is {ready.id}, which is weak. To try for a better one: {better}"))
    return ready


def side_model(name: str, main: Model, settings: Settings) -> Model:
    """A model for digests, a sub-agent or a command."""
    if name == main.name:
        return main
    own = ModelOptions(**settings.model_tables.get(name, {}))
    if own.base_url is None and not is_local(name) and _lives_beside(name, main, settings):
        key = own.api_key_env or main.options.api_key_env
        own = replace(own, base_url=main.options.base_url, api_key_env=key)
    model = resolve_model(name, own, settings.environ)
    if own.headers is None and (model.provider, model.base_url) == (main.provider, main.base_url):
        model = replace(model, headers={**model.headers, **main.headers})
    require_chosen_provider(model, main)
    require_price(model, settings)
    return model


def require_chosen_provider(model: Model, main: Model) -> None:
    """A variable such as OPENAI_BASE_URL must not draw a conversation away by an unknown name."""
    is_chosen = model.options.base_url or implies_provider(model.name)
    is_beside_main = (model.provider, model.base_url) == (main.provider, main.base_url)
    if not is_chosen and not is_beside_main:
        raise SetupError(
            f"The model {model.name!r} is unknown, so it is not sent to another server than "
            f"{main.name}'s. Put its provider first, as in {model.provider}/{model.name}."
        )


def _lives_beside(name: str, main: Model, settings: Settings) -> bool:
    """Whether a model is reached as the main one is: same provider, or none that can be told."""
    if not implies_provider(name):
        return True
    try:
        return resolve_model(name, ModelOptions(), settings.environ).provider == main.provider
    except SetupError:
        return True


def require_price(model: Model, settings: Settings) -> None:
    if settings.max_budget_usd is not None and not model.priced:
        raise SetupError(
            f"--max-budget-usd needs a price for {model.name}. Give input_price and output_price "
            f'under [models."{model.name}"] in config.toml, or use --max-input-tokens.'
        )
