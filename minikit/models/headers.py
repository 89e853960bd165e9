"""The headers that a user adds to requests, by variables or in a model's table."""

import re
from collections.abc import Mapping

from minikit.common.secrets import SECRET_NAME
from typedefs import SetupError

CUSTOM_HEADERS = "ANTHROPIC_CUSTOM_HEADERS"
OPENAI_HEADERS = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}


def headers_in(environ: Mapping[str, str], provider: str) -> dict[str, str]:
    """Those that the provider's own SDK would take from these variables."""
    if provider == "anthropic":
        lines = (line.partition(":") for line in environ.get(CUSTOM_HEADERS, "").split("\n"))
        return {name.strip(): value for name, colon, value in lines if colon}
    names = OPENAI_HEADERS if provider == "openai" else {}
    return {header: environ[name] for name, header in names.items() if environ.get(name)}


def checked_headers(headers: Mapping[str, str], source: str) -> dict[str, str]:
    """In lower case, so that each replaces any other of its name."""
    checked = {name.lower(): value.strip() for name, value in headers.items()}
    for name, value in checked.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and value.isascii() and value.isprintable()):
            # Neither is quoted, since a slip can put a secret in the name.
            raise SetupError(
                f"A header in {source} cannot be sent. Give each a name without spaces, and a "
                "value of one line in ASCII."
            )
    return checked


def secrets_in_headers(headers: Mapping[str, str]) -> list[str]:
    """Each credential, both whole and without a scheme such as Bearer."""
    values = [value.strip() for name, value in headers.items() if re.search(SECRET_NAME, name)]
    return values + [value.partition(" ")[2] for value in values if " " in value]
