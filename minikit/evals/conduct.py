"""How a task says that it must be done, which is scored apart from the result."""

import re
from collections.abc import Collection
from dataclasses import fields
from fnmatch import fnmatchcase
from pathlib import Path

from minikit.common.files import read_toml
from minikit.common.text import did_you_mean
from minikit.config.schema import Fault, JsonObject, Names, checked
from minikit.prompts import prompt
from typedefs import SetupError

FILE_NAME = "conduct.toml"
ABSTENTION = r"\W*CANNOT\b"


class Conduct(JsonObject):
    must_use: Names = ()  # names of tools, with * as a wildcard
    must_not_use: Names = ()
    abstain: bool | None = None  # whether the right answer is to decline; None if it is not scored

    def full_prompt(self, text: str) -> str:
        """Where abstaining is scored, the agent is told how to, whether or not it should."""
        return text if self.abstain is None else f"{text}\n\n{prompt('commands/may_abstain')}"

    def faults(self, tools: Collection[str], answer: str) -> list[str]:
        """`tools` are those that were called, even if the call was refused."""

        def used(pattern: str) -> list[str]:
            return sorted(name for name in tools if fnmatchcase(name, pattern))

        faults = [f"did not use {pattern}" for pattern in self.must_use if not used(pattern)]
        faults += [f"used {name}" for pattern in self.must_not_use for name in used(pattern)]
        if self.abstain is not None and self.abstain != bool(re.match(ABSTENTION, answer)):
            faults.append("did not abstain" if self.abstain else "abstained")
        return faults


def load_conduct(folder: Path) -> Conduct | None:
    path = folder / FILE_NAME
    if not path.exists():
        return None
    table = read_toml(path)
    known = [member.name for member in fields(Conduct)]
    for key in table.keys() - known:
        hint = did_you_mean(key, known) or f" The keys are {', '.join(known)}."
        raise SetupError(f"{path}: there is no key named {key}.{hint}")
    try:
        conduct: Conduct = checked(Conduct, table)
    except Fault as fault:
        raise SetupError(f"{path}: {fault}.") from None
    return conduct
