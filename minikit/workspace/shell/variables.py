"""Chooses the variables that commands in the sandbox get."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from minikit.common.secrets import is_credential, without_secrets
from minikit.config.project import Project


@dataclass(frozen=True)
class Variables:
    """Each method takes the variables that a command outside the sandbox would get."""

    passed: frozenset[str] = frozenset()  # the names that get in, whatever they look like
    agents_own: Mapping[str, str] = field(default_factory=dict, repr=False)  # with models' keys

    @classmethod
    def of(cls, project: Project) -> Self:
        """A project's trusted `env` is meant for its commands. The user's is for every project."""
        settings = project.settings
        latest = {name: entry for entry in project.entries("env") for name in entry.value}
        meant = [name for name in settings.without_keys(project.env) if not latest[name].is_users]
        return cls(frozenset([*settings.pass_env, *meant]), {**settings.environ, **project.env})

    def in_sandbox(self, environ: Mapping[str, str]) -> dict[str, str]:
        given = {}
        for name, value in {**self.agents_own, **environ}.items():
            if name in self.passed or (name in environ and not is_credential(name, value)):
                given[name] = value
            elif name in environ and name.startswith("GIT_CONFIG_"):
                given[name] = without_secrets(value)  # git fails if one of its series is missing
        return given

    def withheld_in(self, text: str, environ: Mapping[str, str]) -> list[str]:
        """The names in this text of those that are set, and that the sandbox does not get."""
        withheld = {*self.agents_own, *environ} - self.in_sandbox(environ).keys()
        return sorted(withheld.intersection(re.findall(r"\w+", text)))
