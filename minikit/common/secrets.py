"""Keeps keys and tokens out of what is stored, shown or sent to a model."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from urllib.parse import unquote, urlsplit

REDACTED = "[key removed from the transcript]"

# Anything shorter is a stand-in, and likely to be an ordinary word too. A message can bear a
# garbled word better than a transcript can, where it would spoil the conversation.
SHORTEST_KEY = 12
SHORTEST_IN_A_MESSAGE = 5

SECRET_NAME = r"(?i)auth|cookie|credential|key|pass|secret|signature|token"
PASSWORD_IN_URL = r"://[^\s/:@]*:([^\s/]+)@"

# A credential as errors quote it: after a header's name, or after "Bearer" if it is no plain word.
_CREDENTIAL = r"""(?ix)
    (?: (?:authorization | api[-_]?key | [-_]token) ["']? (?:[ ]?[:=] | (?<=["']),) [ ]? b?["']
      | (?:authorization | api[-_]?key | [-_]token) [:=] [ ]?
      | \b bearer [ ]+ (?= [a-z]*[\d_~+/=-] | [a-z]+\.\w | [a-z]{16} )
    )
    (?: (?:bearer | basic | token) [ ]+ )?
    ( [^\s"'\\,;&)\]}]+ )
"""


class Secrets:
    def __init__(self, values: Iterable[str], shortest: int = SHORTEST_KEY) -> None:
        keys = [key for key in map(str.strip, values) if len(key) >= shortest]
        spellings = {text for key in keys for text in (key, json.dumps(key)[1:-1])}
        self._spellings = sorted(spellings, key=len, reverse=True)  # one key may hold another

    def hide(self, text: str, marker: str = REDACTED) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, marker)
        return text


def safe_message(message: str, secrets: Iterable[str] = ()) -> str:
    """An error's text without these secrets, nor any other credential that it plainly quotes."""
    known = Secrets([*secrets, *re.findall(_CREDENTIAL, message)], SHORTEST_IN_A_MESSAGE)
    return known.hide(message, "***")


def without_url_details(message: str) -> str:
    """Each address keeps only its host, since any other part may hold a token."""
    return re.sub(r"(https?://)(?:[^\s/]*@)?([^\s/?#'\"]+)[^\s'\"]*", r"\1\2", message)


def secrets_in_url(url: str) -> list[str]:
    parts = urlsplit(url)
    secrets = [parts.username or "", parts.password or "", *parts.path.split("/")]
    secrets += [pair.split("=", 1)[-1] for pair in parts.query.split("&")]
    return secrets + [unquote(secret) for secret in secrets]


def secrets_in_variables(variables: Mapping[str, str]) -> list[str]:
    named = [
        text for name, text in variables.items() if re.search("(?i)key|token|secret|pass", name)
    ]
    return named + re.findall(PASSWORD_IN_URL, "\n".join(variables.values()))


def secrets_in_command(command: Sequence[str]) -> list[str]:
    """The values of flags and variables with telling names, and the passwords in addresses."""
    words = [part for word in command for part in word.split("=", 1)]
    named = [
        value
        for name, value in pairwise(words)
        if re.fullmatch(r"-[\w-]+|[A-Z_]+", name) and re.search(SECRET_NAME, name)
    ]
    return named + re.findall(PASSWORD_IN_URL, "\n".join(command))
