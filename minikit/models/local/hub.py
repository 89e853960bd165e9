"""Lists and downloads files on Hugging Face. A download that was cut short carries on."""

import asyncio
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx2

from minikit.models.connections import Connections
from typedefs import Emit, Progress, SetupError

LISTING_TIMEOUT = httpx2.Timeout(60, connect=10)
FILE_TIMEOUT = httpx2.Timeout(300, connect=10)  # a mirror may fetch a file before it sends any
MAX_IDLE_TRIES = 3  # in a row that bring no bytes
PROGRESS_STEPS = 500


class Unavailable(SetupError):
    """The hub cannot be reached, or will not give this model."""


@dataclass(frozen=True)
class RemoteFile:
    repo: str
    path: str
    size: int
    sha256: str  # empty for a small file, for which the hub gives none

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Hub:
    def __init__(self, environ: Mapping[str, str], connections: Connections) -> None:
        self._url = (environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._connections = connections
        self._headers = {"accept-encoding": "identity"}  # so that ranges count the file's own bytes
        if token := environ.get("HF_TOKEN", "").strip():
            if not (token.isascii() and token.isprintable()):
                raise SetupError("HF_TOKEN holds characters that no token has. Copy it again.")
            # The client drops this header when it is redirected to another host.
            self._headers["authorization"] = f"Bearer {token}"

    async def files(self, repo: str, folder: str) -> dict[str, RemoteFile]:
        url = f"{self._url}/api/models/{repo}/tree/main/{folder}".removesuffix("/")
        try:
            client = await self._connections.client(url)
            response = await client.get(
                url, headers=self._headers, timeout=LISTING_TIMEOUT, follow_redirects=True
            )
            if response.status_code != 200:
                raise _refused(repo, response.status_code)
            return {
                row["path"]: RemoteFile(
                    repo, row["path"], int(row["size"]), row.get("lfs", {}).get("oid", "")
                )
                for row in response.json()
                if row["type"] == "file" and not {"", ".."} & set(row["path"].split("/"))
            }
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError, TypeError) as error:
            raise Unavailable(
                f"Cannot list {repo} on Hugging Face ({_reason(error)}). "
                "Check the network, and HF_ENDPOINT if it is set."
            ) from None

    async def download(self, file: RemoteFile, target: Path, emit: Emit) -> None:
        """The caller holds the folder's lock."""
        if target.exists():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        # Named by its content, so that the start of one version never gets the end of another.
        part = target.with_name(f"{target.name}.{file.sha256[:12] or file.size}.part")
        part.touch()
        idle_tries = 0
        while (had := part.stat().st_size) < file.size:
            try:
                await self._fetch_rest(file, part, emit)
                reason = "it ended early"
            except httpx2.HTTPError as error:
                reason = _reason(error)
            idle_tries = 0 if part.stat().st_size > had else idle_tries + 1
            if idle_tries == MAX_IDLE_TRIES:
                # With nothing to carry on from, another model may as well be tried.
                raise (SetupError if had else Unavailable)(
                    f"The download of {file.name} stopped ({reason}). Run again to carry on."
                )
            await asyncio.sleep(0.1 * idle_tries**4)
        if not await _is_sound(file, part):
            part.unlink()
            raise SetupError(f"{file.name} arrived damaged, and was deleted. Run again to retry.")
        part.replace(target)

    async def _fetch_rest(self, file: RemoteFile, part: Path, emit: Emit) -> None:
        url = f"{self._url}/{file.repo}/resolve/main/{quote(file.path)}"
        headers = {**self._headers, "range": f"bytes={part.stat().st_size}-"}
        client = await self._connections.client(url)
        async with client.stream(
            "GET", url, headers=headers, timeout=FILE_TIMEOUT, follow_redirects=True
        ) as response:
            if response.status_code in (401, 403, 404):
                raise _refused(file.repo, response.status_code)
            if not response.is_success:
                raise httpx2.HTTPError(f"HTTP {response.status_code}")
            # Status 200 is from a server that ignores ranges, and sends it all again.
            with part.open("ab" if response.status_code == 206 else "wb") as output:
                shown = -1
                async for chunk in response.aiter_bytes():
                    output.write(chunk)
                    done = min(output.tell(), file.size)
                    if (step := done * PROGRESS_STEPS // file.size) > shown:
                        shown = step
                        emit(Progress(f"Downloading {file.name}", done, file.size))
                await asyncio.to_thread(os.fsync, output.fileno())


async def _is_sound(file: RemoteFile, part: Path) -> bool:
    digest = hashlib.sha256()
    with part.open("rb") as data:
        while block := await asyncio.to_thread(data.read, 1 << 24):
            await asyncio.to_thread(digest.update, block)
    return part.stat().st_size == file.size and file.sha256 in ("", digest.hexdigest())


def _refused(repo: str, status: int) -> Unavailable:
    cure = "Check the name; a gated or private model needs HF_TOKEN."
    if status == 429 or status >= 500:
        cure = "Try again later."
    return Unavailable(f"Hugging Face did not give {repo} (HTTP {status}). {cure}")


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
