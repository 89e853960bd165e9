"""A web page's text, with its charset label taken as a browser takes it."""

import codecs

from bs4.dammit import EncodingDetector

from minikit.common.encoding import marked_encoding

# Labels that browsers know and Python does not.
_ALIASES = {
    "unicode-1-1-utf-8": "utf-8",
    "iso88591": "cp1252",
    "iso-8859-8-i": "iso8859-8",
    "windows-874": "cp874",
    "dos-874": "cp874",
    "windows-31j": "cp932",
    "windows-949": "cp949",
    "cn-big5": "big5",
    "gb_2312-80": "gbk",
    "koi8": "koi8-r",
    "mac": "mac-roman",
}
# To browsers, the name of each of these means a wider encoding.
_WIDER = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "iso8859-11": "cp874",
    "tis-620": "cp874",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "big5": "big5hkscs",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
    "utf-16": "utf-16-le",
}
_NOT_FOR_PAGES = ("utf-7", "utf-32", "unicode-escape", "raw-unicode-escape", "idna", "punycode")


def labelled_text(body: bytes, label: str | None, is_html: bool) -> str | None:
    """By the byte-order mark, else the header's label, else the page's. None if none is known."""
    if marked := marked_encoding(body):
        return body[len(marked.mark) :].decode(marked.codec, "replace")
    codec = _codec(label)
    if codec is None and is_html:
        codec = _codec(EncodingDetector.find_declared_encoding(body, is_html=True))
        if codec and codec.startswith("utf-16"):
            codec = "utf-8"  # the label itself could be read as ASCII
    return body.decode(codec, "replace") if codec else None


def _codec(label: str | None) -> str | None:
    label = (label or "").strip().lower().removeprefix("x-")
    try:
        name = codecs.lookup(_ALIASES.get(label, label)).name
        "".encode(name)  # refuses codecs that are not for text, such as hex
    except (LookupError, ValueError):
        return None
    return None if name in _NOT_FOR_PAGES else _WIDER.get(name, name)
