"""What a request must pass before any route sees it, and the JSON of every refusal."""

import ipaddress
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mini_agent import BusyError, SetupError
from minikit.common.addresses import LOOPBACK
from minikit.fronts.web.users import User, user_with

EVERY_ADDRESS = ("0.0.0.0", "::")
STAMP_HEADER = "Mini-Agent-Stamp"  # the page sends it with every request
NO_PAGE = "There is no page here. Open the address that the service printed when it started."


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
    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(status, message, headers)
        self.code = code

    def response(self, asked_with: Headers) -> Response:
        if "upgrade-insecure-requests" in asked_with:  # a browser was pointed at this address
            words = NO_PAGE if self.status_code in (401, 404, 405) else self.detail
            return PlainTextResponse(words, self.status_code, self.headers)
        problem = {"code": self.code, "message": self.detail}
        return AsciiJson({"error": problem}, self.status_code, self.headers)


def too_many(what: str, limit: int, cure: str, flag: str) -> Refusal:
    message = f"The limit of {limit} on {what} is reached. {cure}, or raise {flag}."
    return Refusal(429, f"too_many_{flag.removeprefix('--max-')}", message, {"Retry-After": "5"})


def documented(reasons: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    """For a route's or a router's `responses`."""
    return {status: {"model": ErrorBody, "description": why} for status, why in reasons.items()}


def refusal_for(error: Exception, is_for_page: bool) -> Refusal:
    match error:
        case Refusal():
            return error
        case BusyError():
            return Refusal(409, "busy", str(error))
        case SetupError():
            return Refusal(409, "setup_error", str(error))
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
            message = f"{error.detail}. See /openapi.json."
            return Refusal(error.status_code, code, message, error.headers)
    return Refusal(500, "internal_error", "The service failed. Its standard error has the cause.")


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return refusal_for(error, STAMP_HEADER in request.headers).response(request.headers)

    for kind in (HTTPException, RequestValidationError, SetupError, Exception):
        app.add_exception_handler(kind, respond)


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
            return await refusal.response(headers)(scope, receive, send)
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
