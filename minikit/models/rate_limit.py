"""Fits a request under an account's limit of tokens per minute.

Providers count the output that a request allows for, so even a short prompt can be over the limit.
"""

from dataclasses import replace

from minikit.models.failures import Failure
from minikit.models.model import Model
from minikit.models.tokens import estimate_tokens
from typedefs import Request

MIN_OUTPUT_TOKENS = 1024  # with less room than this, it is the prompt that must shrink


class RateLimits:
    """The limits that an agent has run into. None is stored, since an account's may be raised."""

    def __init__(self) -> None:
        self._tokens: dict[str, int] = {}  # by the model's name

    def fit(self, model: Model, request: Request) -> Model:
        """The model, with no more output than its known limit leaves room for."""
        if model.name not in self._tokens:
            return model
        room = max(self._tokens[model.name] - estimate_tokens(request), MIN_OUTPUT_TOKENS)
        return _with_output(model, min(room, model.max_output_tokens))

    def learn(self, model: Model, failure: Failure) -> Model | None:
        """The model with less output, if that would mend the failure."""
        if not failure.over_rate_limit:
            return None
        limit, requested = failure.over_rate_limit
        self._tokens[model.name] = limit
        room = model.max_output_tokens - (requested - limit)
        # A little is held back, since the next request's count may differ.
        return _with_output(model, int(0.95 * room)) if room >= MIN_OUTPUT_TOKENS else None


def _with_output(model: Model, tokens: int) -> Model:
    options = replace(model.options, max_output_tokens=tokens)
    return replace(model, max_output_tokens=tokens, options=options)
