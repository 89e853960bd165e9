"""Loads a run for a report: priced, with no key and no server, and without the providers' keys."""

import json
from collections.abc import Iterable
from pathlib import Path

from minikit.common.text import valid_unicode
from minikit.config.settings import Settings
from minikit.host.transcript.replay import Step, StoredRun, replay
from minikit.models.catalogue import resolve_model
from minikit.models.model import Model
from typedefs import Json, ModelOptions, SetupError

# A model that has a base URL needs no key. Nothing is ever sent there.
NO_SERVER = "http://unused.invalid"


def load_run(transcript: Path, settings: Settings) -> StoredRun:
    run = replay(transcript, Keys(settings).clean_record)
    _set_costs(run.all_steps(), settings)
    return run


def _set_costs(steps: Iterable[Step], settings: Settings) -> None:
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


class Keys:
    """Keeps them out of a report. Claude Code's transcripts may hold them."""

    def __init__(self, settings: Settings) -> None:
        self._secrets = settings.masks_for_keys()

    def clean_text(self, text: str) -> str:
        """Without keys, and without the half characters that UTF-8 cannot hold."""
        return valid_unicode(self._secrets.hide(text))

    def clean_record(self, record: Json) -> Json:
        """The same for every string in it. NaN and Infinity, which JSON lacks, become text."""
        text = self.clean_text(json.dumps(record, ensure_ascii=False))
        cleaned: Json = json.loads(text, parse_constant=str)
        return cleaned
