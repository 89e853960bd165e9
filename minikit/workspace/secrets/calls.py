"""Turns the masks in a call back into their secrets, or refuses the call."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from minikit.common.encoding import decode
from minikit.common.masks import MASK, MaskError
from minikit.common.paths import home
from minikit.mcp.handles import Route
from minikit.prompts import prompt
from minikit.workspace.secrets.known import KnownSecrets
from typedefs import Json, ToolResult

MAX_FILE_BYTES = 20_000_000


@dataclass(frozen=True)
class UnmaskingRoute(Route):
    """Secrets come back only here, so that no hook, question or event is given them."""

    secrets: KnownSecrets

    @classmethod
    def of(cls, route: Route, secrets: KnownSecrets) -> "UnmaskingRoute":
        return cls(route.tool, route.handle, route.name_on_server, secrets)

    async def refusal(self, arguments: Json) -> str | None:
        try:
            await self._unmasked(arguments)
        except MaskError as error:
            return self._refusal(error)
        return None

    async def call(self, arguments: Json, state: Json) -> ToolResult:
        try:
            return await super().call(await self._unmasked(arguments), state)
        except MaskError as error:  # the file changed while the user was asked
            return ToolResult.error(self._refusal(error))

    async def preview(self, arguments: Json, state: Json) -> str:
        try:
            text = await super().preview(await self._unmasked(arguments), state)
        except MaskError:
            return ""
        # What the model wrote out stays, or it could have the user approve text unseen.
        secrets, written = self.secrets, json.dumps(arguments)
        known = secrets.known()
        unwritten = {key: known[key] for key in known if json.dumps(key)[1:-1] not in written}
        return secrets.hide(text, unwritten)

    @property
    def _edits_a_file(self) -> bool:
        return self.handle.name == "builtin" and self.tool.kind == "edit"

    def _refusal(self, error: MaskError) -> str:
        return prompt(f"secrets/{'not_in_file' if self._edits_a_file else 'in_call'}", mask=error)

    async def _unmasked(self, arguments: Json) -> Json:
        only_tells = self.tool.read_only or self.handle.name == "ending"
        if only_tells or not re.search(MASK, str(arguments)):
            return arguments
        secrets, settings = self.secrets, self.secrets.settings
        if not self._edits_a_file:
            return secrets.restore(arguments, "")
        name = secrets.restore(str(arguments.get(self.tool.subject)), "")  # refuses a mask there
        path = home(settings.environ) / name[2:] if name.startswith("~/") else settings.cwd / name
        return secrets.restore(arguments, await secrets.boundary.to_thread(_text_of, path))


def _text_of(path: Path) -> str:
    try:
        is_fit = os.path.isfile(path) and path.stat().st_size <= MAX_FILE_BYTES
        decoded = decode(path.read_bytes()) if is_fit else None
    except OSError:
        return ""
    return decoded[0] if decoded else ""
