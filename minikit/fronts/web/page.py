"""Serves the page. Its files are public; everything that it shows comes from the guarded API.

The files in static/ are plain ES modules, with no build step. Only render.py makes HTML; all else
is added as text. stream.js, timeline.js and questions.js work for anything that has `/events` and
`/answers` routes. The tests in tests/web/test_page*.py need Chromium on PATH.
"""

from functools import cache
from pathlib import Path
from typing import Literal

from fastapi import APIRouter, Depends, HTTPException
from fastapi.responses import FileResponse
from pydantic import BaseModel

from minikit import report
from minikit.fronts.web import render
from minikit.fronts.web.routes import guard

STATIC = Path(__file__).parent / "static"
REPORT_STYLE = Path(report.__file__).parent / "templates" / "style.css"
MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}

COMMON_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
PAGE_POLICY = f"{COMMON_POLICY}; style-src 'self'"
# A report carries its own styles. It is shown in a frame that can run no script.
VIEWER_POLICY = f"{COMMON_POLICY}; style-src 'self' 'unsafe-inline'; frame-src blob:"

router = APIRouter()


class Source(BaseModel):
    text: str
    kind: Literal["markdown", "diff", "command", "text"] = "markdown"


class Rendered(BaseModel):
    html: str


@router.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return _file(STATIC / "index.html", "text/html")


@router.get("/jobs", include_in_schema=False)
async def jobs_page() -> FileResponse:
    return _file(STATIC / "jobs.html", "text/html")


@router.get("/report", include_in_schema=False)
async def report_viewer() -> FileResponse:
    return _file(STATIC / "report.html", "text/html", VIEWER_POLICY)


@router.get("/static/{name}", include_in_schema=False)
async def static(name: str) -> FileResponse:
    if not (path := _static_files().get(name)):
        raise HTTPException(404, "The page has no such file. Reload it.")
    return _file(path, MEDIA_TYPES[path.suffix])


@router.post("/api/render", dependencies=[Depends(guard)])
def render_text(source: Source) -> Rendered:
    """Markdown, a diff or a command as HTML that is safe to show."""
    text = source.text.encode(errors="replace").decode()  # a stream can split a surrogate pair
    return Rendered(html=render.rendered(text, source.kind))


@cache
def _static_files() -> dict[str, Path]:
    own = {path.name: path for path in STATIC.iterdir() if path.suffix in MEDIA_TYPES}
    return own | {"report.css": REPORT_STYLE}


def _file(path: Path, media_type: str, policy: str = PAGE_POLICY) -> FileResponse:
    headers = {
        "Content-Security-Policy": policy,
        "Cache-Control": "no-cache",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
    return FileResponse(path, media_type=media_type, headers=headers)
