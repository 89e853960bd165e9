"""Prices the requests of a run that is over, with no key and no server."""

from collections.abc import Iterable

from minikit.config.settings import Settings
from minikit.models.catalogue import Model, resolve_model
from minikit.report.run import Step
from typedefs import ModelOptions, SetupError

# A model that has a base URL needs no key. Nothing is ever sent there.
NO_SERVER = "http://unused.invalid"


def set_costs(steps: Iterable[Step], settings: Settings) -> None:
    models: dict[str, Model | None] = {}
    for step in steps:
        if step.model not in models:
            models[step.model] = _model_named(step.model, settings)
        model = models[step.model]
        step.cost = model.cost(step.usage, step.billed) if model else step.billed


def _model_named(stored: str, settings: Settings) -> Model | None:
    # A reply records its model's name without these two prefixes, which a table may have.
    names = (stored, f"openai/{stored}", f"anthropic/{stored}")
    table = next((settings.model_tables[n] for n in names if n in settings.model_tables), {})
    prices = {key: value for key, value in table.items() if key.endswith("_price")}
    try:
        return resolve_model(stored, ModelOptions(base_url=NO_SERVER, **prices), {})
    except (SetupError, OSError):  # a name that no model could have
        return None
