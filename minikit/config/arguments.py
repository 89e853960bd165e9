"""The parser on which each of our commands declares its flags."""

from argparse import ArgumentParser, ArgumentTypeError
from typing import Any, NoReturn

from minikit import __version__
from minikit.common.text import did_you_mean
from minikit.config.schema import Fault, checked
from typedefs import SetupError


class Parser(ArgumentParser):
    def __init__(self, **about: Any) -> None:
        super().__init__(allow_abbrev=False, **about)
        self.add_argument("--version", action="version", version=f"%(prog)s {__version__}")

    def add_number(self, flag: str, kind: object, default: float | None, about: str) -> None:
        def convert(text: str) -> object:
            try:
                return checked(kind, text)
            except Fault as fault:
                raise ArgumentTypeError(f"takes {fault.wanted}, not {text!r}") from None

        about += "" if default is None else f" (default: {default})"
        self.add_argument(flag, metavar="N", type=convert, default=default, help=about)

    def error(self, message: str) -> NoReturn:
        """argparse would exit 2, which here means "paused"."""
        stray = message.partition("unrecognized arguments: ")[2].replace("=", " ").split()
        hint = did_you_mean(stray[0], self._option_string_actions) if stray else ""
        raise SetupError(f"{message}.{hint} See --help.")
