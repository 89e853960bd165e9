"""What a request must pass before any route sees it, and the JSON of every refusal."""

import hmac
import ipaddress
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minikit.common.addresses import LOOPBACK
from minikit.fronts.web.users import Limits, User
from minikit.jobs.database import Unavailable
from minikit.jobs.record import Declined
from typedefs import BusyError, SetupError

EVERY_ADDRESS = ("0.0.0.0", "::")
STAMP_HEADER = "Mini-Agent-Stamp"  # The page sends it with every request.
NO_PAGE = "There is no page here. Open the address that the service printed when it started."
RETRY = {"Retry-After": "5"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: RETRY, 503: RETRY}
DECLINED_STATUS = {"not_found": 404, "too_many_queued": 429}
HANDLED = (HTTPException, RequestValidationError, SetupError, Declined, Unavailable, Exception)


class Problem(BaseModel):
    code: str
    message: str


class ErrorBody(BaseModel):
    error: Problem


class AsciiJson(JSONResponse):
    """Escapes all but ASCII, since a file's name or a model's text may hold half a surrogate."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


class Refusal(HTTPException):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, message, HEADERS.get(status))
        self.code = code


def too_many(what: str, limit: int, cure: str, flag: str) -> Refusal:
    message = f"The limit of {limit} on {what} is reached. {cure}, or raise {flag}."
    return Refusal(429, f"too_many_{flag.removeprefix('--max-')}", message)


async def refuse(request: Request, error: Exception) -> Response:
    refusal = _as_refusal(error, is_for_page=STAMP_HEADER in request.headers)
    status, headers = refusal.status_code, getattr(error, "headers", refusal.headers)
    if "upgrade-insecure-requests" in request.headers:  # A browser was pointed at this address.
        words = NO_PAGE if status in (401, 404, 405) else refusal.detail
        return PlainTextResponse(words, status, headers)
    return AsciiJson({"error": {"code": refusal.code, "message": refusal.detail}}, status, headers)


def _as_refusal(error: Exception, is_for_page: bool) -> Refusal:
    match error:
        case Refusal():
            return error
        case SetupError():
            return Refusal(
                409, "busy" if isinstance(error, BusyError) else "setup_error", str(error)
            )
        case Declined():
            return Refusal(DECLINED_STATUS.get(error.code, 409), error.code, str(error))
        case Unavailable():
            message = "The database of jobs does not answer. Try again once it is back."
            return Refusal(503, "store_unavailable", message)
        case RequestValidationError() if is_for_page:
            # A body that may take several shapes also has the faults of those that were not meant.
            fault = min(error.errors(), key=lambda e: e["type"] in ("missing", "extra_forbidden"))
            message = f"{fault['input']!r:.80} is not a valid {fault['loc'][-1]}. Correct it."
            return Refusal(422, "invalid_request", message)
        case RequestValidationError():
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
            return Refusal(422, "invalid_request", f"{'; '.join(faults)}. See /openapi.json.")
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return Refusal(error.status_code, code, f"{error.detail}. See /openapi.json.")
    return Refusal(500, "internal_error", "The service failed. Its standard error has the cause.")


@dataclass
class Access:
    """It is middleware, so that a stranger's body is refused unread. It sets `request.user`."""

    app: ASGIApp
    users: Sequence[User]
    hosts: Collection[str]  # the names that the service goes by, besides loopback's

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, size = Request(scope), 0
        try:
            self._check_site(request.headers.get("host", "").lower(), request.headers.get("origin"))
            if scope["path"].startswith("/api/"):
                scope["user"] = self._authenticate(request.headers.get("authorization", ""))
            _check_size(int(request.headers.get("content-length", 0)))
        except Refusal as refusal:
            response = await refuse(request, refusal)
            return await response(scope, receive, send)

        async def receive_counted() -> Message:  # A body in chunks states no length.
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            _check_size(size)
            return message

        return await self.app(scope, receive_counted, send)

    def _check_site(self, host: str, origin: str | None) -> None:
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
            ipaddress.ip_address(name)  # Another site can point a name at us, but not an address.
        except ValueError:
            return False
        return any(address in self.hosts for address in EVERY_ADDRESS)

    def _authenticate(self, authorization: str) -> User:
        """Every token is compared, each in constant time."""
        scheme, _, token = authorization.partition(" ")
        given = token.strip().encode()
        matches = [user for user in self.users if hmac.compare_digest(user.token.encode(), given)]
        if scheme.lower() == "bearer" and matches:
            return matches[0]
        message = "Send Authorization: Bearer TOKEN, or open the address that the service printed."
        raise Refusal(401, "unauthorized", message)


def _check_size(size: int) -> None:
    if size > Limits.body_bytes:
        message = f"A body may have {Limits.body_bytes:,} bytes. Name a large file with @ instead."
        raise Refusal(413, "too_large", message)
