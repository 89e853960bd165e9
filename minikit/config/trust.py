"""Remembers what the user has agreed to: parts of a project's set-up, and rules to keep."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress

from minikit.common.files import read_json, write_text
from minikit.common.paths import state_folder
from minikit.config.settings import Settings
from typedefs import Ask, Emit, Notice, Question, SetupError


class Trust:
    """Item by item, so that a change is asked about and the rest goes on working.

    An item is the text that the user is shown. Its hash is kept, outside the project.
    """

    def __init__(self, settings: Settings, ask: Ask | None, emit: Emit) -> None:
        name = _digest(str(settings.cwd))
        self._path = state_folder(settings.environ) / "trust" / f"{name}.json"
        self._settings = settings
        self._ask = ask
        self._emit = emit

    async def accepted(self, items: list[str]) -> set[str]:
        """Those that count, after one question about any that are new."""
        if self._settings.confine and items:
            kinds = ", ".join(dict.fromkeys(item.partition(":")[0] for item in items))
            self._emit(Notice(f"A confined agent ignores the project's set-up ({kinds})."))
            return set()
        if self._settings.trust or not items:
            return set(items)
        known = self._known()
        new = [item for item in dict.fromkeys(items) if _digest(item) not in known]
        if new and self._ask:
            text = "This project sets up the above, which can run commands as you. Trust it?"
            if (await self._ask(Question("trust", text, "\n".join(new)))).approved:
                try:
                    self.remember(new)
                except SetupError as error:
                    self._emit(Notice(f"Trusted for this session only. {error}"))
                return set(items)
        elif new:
            kinds = ", ".join(dict.fromkeys(item.partition(":")[0] for item in new))
            self._emit(Notice(f"Ignoring this project's untrusted set-up ({kinds}). Add --trust."))
        return set(items) - set(new)

    def remember(self, items: Iterable[str]) -> None:
        hashes = sorted(self._known() | set(map(_digest, items)))
        record = {"format": 1, "project": str(self._settings.cwd), "trusted": hashes}
        write_text(self._path, json.dumps(record, indent=2) + "\n")

    def _known(self) -> set[str]:
        with suppress(SetupError, TypeError):  # a damaged record costs only a question
            return set(read_json(self._path).get("trusted", []))
        return set()


def item(kind: str, value: object) -> str:
    """As JSON, so that no control character can hide a part of it from the user."""
    return f"{kind}: {json.dumps(value, sort_keys=True)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
