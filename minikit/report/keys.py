"""Keeps the providers' keys out of a report. Claude Code's transcripts may hold them."""

import json

from minikit.host.journal import REDACTED, SHORTEST_SECRET
from minikit.host.settings import Settings
from minikit.host.transcript import SURROGATE
from typedefs import Json


class Keys:
    def __init__(self, settings: Settings) -> None:
        values = {value.strip() for value in settings.keys_in(settings.environ).values()}
        keys = [value for value in values if len(value) >= SHORTEST_SECRET]
        spellings = {text for key in keys for text in (key, json.dumps(key)[1:-1])}
        self._spellings = sorted(spellings, key=len, reverse=True)  # one key may hold another

    def clean_text(self, text: str) -> str:
        """Without keys, and without the half characters that UTF-8 cannot hold."""
        for spelling in self._spellings:
            text = text.replace(spelling, REDACTED)
        return text if text.isascii() else SURROGATE.sub("\ufffd", text)

    def clean_record(self, record: Json) -> Json:
        """The same for every string in it. NaN and Infinity, which JSON lacks, become text."""
        text = self.clean_text(json.dumps(record, ensure_ascii=False))
        cleaned: Json = json.loads(text, parse_constant=str)
        return cleaned
