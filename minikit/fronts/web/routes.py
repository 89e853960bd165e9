"""What all routes under /api share, and those about the workspace."""

import asyncio
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer

from minikit import __version__
from minikit.config.settings import PERMISSION_MODES
from minikit.fronts.web import shapes
from minikit.fronts.web.errors import STAMP_HEADER, AsciiJson, Refusal, authenticate, documented
from minikit.fronts.web.shapes import described
from minikit.fronts.web.workspace import Workspace
from minikit.report.page import report_html

REFUSALS = {
    400: "The body cannot be read.",
    401: "The token is missing or wrong.",
    403: "The Host or the Origin is foreign.",
    404: "This user has no such thing.",
    409: "It is busy, open elsewhere or changed, or the set-up must be mended.",
    413: "The body is too large.",
    422: "The request does not fit this description.",
    429: "A limit is reached.",
    503: "The service is stopping.",
}
# The report has no script and loads nothing.
REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox"


async def guard(
    request: Request, _: Annotated[Any, Depends(HTTPBearer(auto_error=False))]
) -> Workspace:
    """The dependency of every route that needs a token. Identity comes from that alone."""
    workspaces: dict[str, Workspace] = request.app.state.workspaces
    users = [workspace.user for workspace in workspaces.values()]
    workspace = workspaces[authenticate(request.headers.get("authorization", ""), users).name]
    if request.headers.get(STAMP_HEADER, workspace.stamp) != workspace.stamp:
        message = "The service was started again with another set-up. Look, and then try again."
        raise Refusal(409, "service_changed", message)
    return workspace


Own = Annotated[Workspace, Depends(guard)]


async def report_of(transcript: Path, workspace: Workspace) -> Response:
    page = await asyncio.to_thread(report_html, transcript, workspace.settings)
    return HTMLResponse(page, headers={"Content-Security-Policy": REPORT_POLICY})


router = APIRouter(prefix="/api", responses=documented(REFUSALS))


@router.get("/info", responses=described(shapes.Info))
async def info(workspace: Own) -> Response:
    """Who the token stands for, and what a new conversation would start with."""
    return AsciiJson(
        {
            "user": workspace.user.name,
            "folder": str(workspace.user.folder),
            "version": __version__,
            "stamp": workspace.stamp,
            "modes": [mode for mode in PERMISSION_MODES if mode != "default"],  # which is manual
            "limits": asdict(workspace.limits),
            **await asyncio.to_thread(workspace.set_up),
        }
    )


@router.get("/files", responses=described(shapes.Files))
async def files(workspace: Own, q: Annotated[str, Query(max_length=200)] = "") -> Response:
    """The project's files and folders that best match a few letters, to complete an @path."""
    return AsciiJson({"files": await workspace.search_files(q)})


@router.get("/conversations", responses=described(shapes.Listing))
async def conversations(workspace: Own, q: str = "") -> Response:
    """The newest first, the terminal's included. `q` is words to search for, or an id's start."""
    return AsciiJson({"conversations": await workspace.listing(q)})


@router.post("/conversations", status_code=201)
async def create(workspace: Own, choices: shapes.Choices | None = None) -> shapes.Created:
    """The id is the transcript's, so `mini-agent --resume` takes it."""
    return shapes.Created(id=await workspace.create(choices.given() if choices else {}))
