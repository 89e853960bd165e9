"""What a request must pass before any route sees it: its host, origin, token and size."""

import ipaddress
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minikit.common.addresses import LOOPBACK
from minikit.fronts.web.errors import Refusal
from minikit.fronts.web.users import User, user_with

EVERY_ADDRESS = ("0.0.0.0", "::")


@dataclass
class Access:
    """Middleware, so that a stranger's body is refused unread."""

    app: ASGIApp
    users: Sequence[User]
    hosts: Collection[str]  # the names that the service goes by, besides loopback's
    body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            self._check_site(headers)
            if scope["path"].startswith("/api/"):
                authenticate(headers.get("authorization", ""), self.users)
            self._check_size(int(headers.get("content-length", 0)))
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        return await self.app(scope, self._counting(receive), send)

    def _check_site(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own(host):
            message = f"This service does not go by {host!r}. To add a name, give --public-host."
            raise Refusal(403, "foreign_host", message)
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            message = "Pages of other sites may not call this service. Use its own page."
            raise Refusal(403, "foreign_origin", message)

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name in LOOPBACK or name in self.hosts:
                return True
            ipaddress.ip_address(name)  # unlike a name, another site cannot point one at us
        except ValueError:
            return False
        return any(address in self.hosts for address in EVERY_ADDRESS)

    def _check_size(self, size: int) -> None:
        if size > self.body_bytes:
            message = (
                f"A body may have {self.body_bytes:,} bytes. Name a large file with @ instead."
            )
            raise Refusal(413, "too_large", message)

    def _counting(self, receive: Receive) -> Receive:
        """For a body that comes in chunks, with no length stated."""
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        return counted


def authenticate(authorization: str, users: Sequence[User]) -> User:
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() == "bearer" and (user := user_with(token.strip(), users)):
        return user
    message = "Send Authorization: Bearer TOKEN, or open the address that the service printed."
    raise Refusal(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
