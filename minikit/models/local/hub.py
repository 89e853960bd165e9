"""A program that lists and downloads files on Hugging Face, and prints lines of JSON.

    hub.py list REPO FOLDER                      prints {"files": {path: [size, SHA-256]}}
    hub.py get REPO PATH SIZE SHA256 TARGET      prints {"progress": [label, bytes, size]}

Either may end with {"error": message, "unavailable": whether another model is worth trying}.
It is a program because huggingface_hub blocks, and takes its settings from the environment.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import IO, NoReturn

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def fail(message: str, *, unavailable: bool) -> NoReturn:
    report(error=message, unavailable=unavailable)
    sys.exit()


def list_files(repo: str, folder: str) -> None:
    files = {
        entry.path: [entry.size, entry.lfs.sha256 if entry.lfs else ""]
        for entry in HfApi().list_repo_tree(repo, folder or None)
        if isinstance(entry, RepoFile) and not {"", ".."} & set(entry.path.split("/"))
    }
    report(files=files)


def download(url: str, size: int, sha256: str, target: Path) -> None:
    """hf_hub_download will not do, since it starts afresh when interrupted and checks no hash."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # It is named by its content, so that the start of one version never gets the end of another.
    part = target.with_name(f"{target.name}.{sha256[:12] or size}.part")
    with part.open("a+b") as file:
        while (had := file.tell()) < size:
            try:
                fetch_rest(url, file, f"Downloading {target.name}", size)
                break
            except httpx2.HTTPError as error:
                if not file.tell() and not isinstance(error, httpx2.RequestError):
                    raise  # the file is refused, and `main` gives the cure for that
                if file.tell() <= had:  # an attempt that got further earns another
                    message = f"The download of {target.name} stopped ({reason(error)})."
                    fail(f"{message} Run again to carry on.", unavailable=not file.tell())
        file.seek(0)
        os.fsync(file.fileno())
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if part.stat().st_size != size or sha256 not in ("", digest):
        part.unlink()
        message = f"{target.name} arrived damaged, and was deleted. Run again to retry."
        fail(message, unavailable=False)
    part.replace(target)


def fetch_rest(url: str, file: IO[bytes], label: str, size: int) -> None:
    headers = build_hf_headers() | ({"range": f"bytes={file.tell()}-"} if file.tell() else {})
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    # It waits out a busy server. A broken connection is left to `download`.
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()
    ) as response:
        if response.raise_for_status().status_code == 200:  # the server sends all of it
            file.seek(0)
            file.truncate()
        for chunk in response.iter_bytes(constants.DOWNLOAD_CHUNK_SIZE):
            file.write(chunk)
            file.flush()
            report(progress=[label, min(file.tell(), size), size])


def reason(error: Exception) -> str:
    if response := getattr(error, "response", None):
        return f"HTTP {response.status_code}"
    return str(error).partition("\n")[0] or type(error).__name__


def main(command: str, repo: str, path: str, *rest: str) -> None:
    try:
        if command == "list":
            list_files(repo, path)
        else:
            download(hf_hub_url(repo, path), int(rest[0]), rest[1], Path(rest[2]))
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError, TypeError) as error:
        cure = "Check the network, and HF_ENDPOINT if it is set."
        if response := getattr(error, "response", None):
            cure = "Check the name; a gated or private model needs HF_TOKEN."
            if response.status_code in (408, 429) or response.is_server_error:
                cure = "Try again later."
        fail(f"Hugging Face did not give {repo} ({reason(error)}). {cure}", unavailable=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
