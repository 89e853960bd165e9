"""Every refusal is JSON with a code and a message, whatever raised it."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from mini_agent import BusyError, SetupError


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

    def response(self) -> AsciiJson:
        problem = {"code": self.code, "message": self.detail}
        return AsciiJson({"error": problem}, self.status_code, self.headers)


def too_many(what: str, limit: int, cure: str, flag: str) -> Refusal:
    message = f"The limit of {limit} on {what} is reached. {cure}, or raise {flag}."
    return Refusal(429, f"too_many_{flag.removeprefix('--max-')}", message, {"Retry-After": "5"})


def documented(reasons: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    """For a route's or a router's `responses`."""
    return {status: {"model": ErrorBody, "description": why} for status, why in reasons.items()}


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case BusyError():
            return Refusal(409, "busy", str(error))
        case SetupError():
            return Refusal(409, "setup_error", str(error))
        case RequestValidationError():
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
            return Refusal(422, "invalid_request", f"{'; '.join(faults)}. See /openapi.json.")
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            message = f"{error.detail}. See /openapi.json."
            return Refusal(error.status_code, code, message, error.headers)
    return Refusal(500, "internal_error", "The service failed. Its standard error has the cause.")


def handle_errors(app: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> AsciiJson:
        return refusal_for(error).response()

    for kind in (HTTPException, RequestValidationError, SetupError, Exception):
        app.add_exception_handler(kind, respond)
