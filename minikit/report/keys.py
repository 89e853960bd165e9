"""Keeps the providers' keys out of a report. Claude Code's transcripts may hold them."""

import json

from minikit.common.secrets import Secrets
from minikit.common.text import valid_unicode
from minikit.config.settings import Settings
from typedefs import Json


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._secrets = Secrets(settings.secrets_in(settings.environ))

    def clean_text(self, text: str) -> str:
        """Without keys, and without the half characters that UTF-8 cannot hold."""
        return valid_unicode(self._secrets.hide(text))

    def clean_record(self, record: Json) -> Json:
        """The same for every string in it. NaN and Infinity, which JSON lacks, become text."""
        text = self.clean_text(json.dumps(record, ensure_ascii=False))
        cleaned: Json = json.loads(text, parse_constant=str)
        return cleaned
