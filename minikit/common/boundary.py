"""Where work on a project's files is done, when the paths are the project's to choose."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Caller(Protocol):
    def __call__(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...


class Boundary:
    """This one stops nothing. A confined agent has a `LandlockBoundary` in its place."""

    is_enforced = False
    denied: tuple[Path, ...] = ()  # what commands may not read

    def call(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """It blocks."""
        return work(*args, **kwargs)

    async def to_thread(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(lambda: self.call(work, *args, **kwargs))

    def worker(self) -> Caller:
        """Returns a quicker `call`, for many small pieces of work that come one at a time."""
        return self.call

    def widened(self, *paths: Path) -> "Boundary":
        """Returns a boundary in which these can be read and written too."""
        return self

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Keeps the variables that commands may see."""
        return dict(environ)


UNBOUNDED = Boundary()
