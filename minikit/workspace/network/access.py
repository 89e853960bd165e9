"""Decides which hosts sandboxed commands may reach, by the patterns or by asking."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from minikit.common.addresses import LOOPBACK, is_public
from minikit.common.tasks import cancel_all
from typedefs import Emit, SetupError

AskHost = Callable[[str], Awaitable[bool | None]]  # None if it could not be asked just now

WEB_PORTS = (80, 443)
AUTHORITY = r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w-]+(?:\.[\w-]+)*)\.?)(?::(?P<port>\d{1,5}))?"


class Address(NamedTuple):
    host: str  # in lower case, with no brackets and no final dot
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Pattern(NamedTuple):
    host: str
    port: int | None
    is_wildcard: bool  # it stands for the names below the host, and not for the host itself

    def matches(self, address: Address) -> bool:
        if self.port not in (None, address.port):
            return False
        if self.is_wildcard:
            return address.host.endswith(f".{self.host}")
        return self.host == address.host or (self.host in LOOPBACK and address.host in LOOPBACK)


def split_authority(text: str) -> tuple[str, int | None]:
    """The host and port of HOST[:PORT]. Anything else is a ValueError."""
    match = re.fullmatch(AUTHORITY, text.lower(), re.ASCII)
    if match is None or not 0 < int(match["port"] or 1) < 65536:
        raise ValueError(f"{text!r} is not HOST[:PORT]")
    host = match["name"] or str(ip_address(match["ipv6"]))
    return host, int(match["port"]) if match["port"] else None


def check_pattern(text: str) -> Pattern:
    is_wildcard = text.startswith("*.")
    with suppress(ValueError):
        host, port = split_authority(text.removeprefix("*."))
        # No top-level domain is a number, so such a wildcard could match only addresses.
        if not (is_wildcard and (":" in host or host.rpartition(".")[2].isdigit())):
            return Pattern(host, port, is_wildcard)
    raise SetupError(
        f"{text!r} is not a host to allow. Write HOST or HOST:PORT with no scheme or path, "
        "such as example.com, *.example.com, 127.0.0.1:8080 or [::1]:8080"
    )


class Network:
    """One agent's patterns and answers, which outlive any one start of its sandbox."""

    def __init__(
        self,
        allowed: Sequence[str],
        environ: Mapping[str, str],
        ask: AskHost | None,
        emit: Emit,
        is_confined: bool = False,
    ) -> None:
        self.environ = environ  # it may name a proxy of the user's
        self.emit = emit
        self.can_ask = ask is not None
        self.is_confined = is_confined  # then no answer opens this machine or a private network
        self._patterns = [check_pattern(text) for text in allowed]
        self._ask = ask
        self._answers: dict[Address, bool] = {}
        self._questions: dict[Address, asyncio.Task[None]] = {}  # only those still open
        self._denials: dict[str, None] = {}  # a set that keeps its order

    @property
    def is_asking(self) -> bool:
        return bool(self._questions)

    @property
    def may_reach_loopback(self) -> bool:
        return self.can_ask or any(pattern.host in LOOPBACK for pattern in self._patterns)

    def allow(self, pattern: str) -> None:
        self._patterns.append(check_pattern(pattern))

    def is_listed(self, address: Address) -> bool:
        return any(pattern.matches(address) for pattern in self._patterns)

    def must_be_public(self, address: Address) -> bool:
        named = (pattern for pattern in self._patterns if not pattern.is_wildcard)
        return self.is_confined and not any(pattern.matches(address) for pattern in named)

    async def permits(self, address: Address) -> bool:
        """Asks if need be, and records a refusal."""
        if self.is_listed(address):
            return True
        subject = _subject(address)
        is_closed = self.is_confined and _is_plainly_private(address.host)
        if self._ask and not is_closed and subject not in self._answers:
            if subject not in self._questions:
                question = asyncio.create_task(self._remember(self._ask, address))
                question.add_done_callback(lambda _: self._questions.pop(subject))
                self._questions[subject] = question
            # The question outlives this connection, since a program that gives up tries again.
            await asyncio.wait([self._questions[subject]])
        if not is_closed and self._answers.get(subject):
            return True
        self.note_denial(address)
        return False

    def note_denial(self, address: Address) -> None:
        self._denials[str(address)] = None

    def explain_refusal(self, address: Address) -> str:
        if _subject(address) in self._answers:
            return f"The user did not allow the sandbox to reach {address}"
        return f"The sandbox may not reach {address}. The user can pass --allow-host {address}"

    def take_denials(self) -> list[str]:
        denials, self._denials = self._denials, {}
        return list(denials)

    async def withdraw_questions(self) -> None:
        """Their connections are refused, and the next ones ask again."""
        await cancel_all(self._questions.values())

    async def _remember(self, ask: AskHost, address: Address) -> None:
        """A question that was cancelled or not put leaves no answer, and so is asked again."""
        if (answer := await ask(str(address))) is not None:
            self._answers[_subject(address)] = answer


def _is_plainly_private(host: str) -> bool:
    try:
        return not is_public(host)
    except ValueError:  # a name, which the proxy looks up
        return host in LOOPBACK


def _subject(address: Address) -> Address:
    """It is the same for all the addresses that one answer covers."""
    if address.host in LOOPBACK:
        return Address(LOOPBACK[0], address.port)
    return Address(address.host, 443) if address.port in WEB_PORTS else address
