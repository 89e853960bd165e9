"""A program that lists and downloads files on Hugging Face, and prints lines of JSON.

    hub.py list REPO FOLDER                      prints {"files": {path: [size, SHA-256]}}
    hub.py get REPO PATH SIZE SHA256 TARGET      prints {"done": bytes} as it goes

Either may end with {"error": message, "unavailable": whether another model is worth trying}.
It is a program because huggingface_hub blocks, and takes its settings from the environment.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import httpx2
from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def fail(message: str, *, unavailable: bool) -> NoReturn:
    report(error=message, unavailable=unavailable)
    sys.exit()


def list_files(repo: str, folder: str) -> None:
    try:
        entries = list(HfApi().list_repo_tree(repo, folder or None))
    except HfHubHTTPError:
        raise
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError, TypeError) as error:
        cure = "Check the network, and HF_ENDPOINT if it is set."
        fail(f"Cannot list {repo} on Hugging Face ({reason(error)}). {cure}", unavailable=True)
    files = {
        entry.path: [entry.size, entry.lfs.sha256 if entry.lfs else ""]
        for entry in entries
        if isinstance(entry, RepoFile) and not {"", ".."} & set(entry.path.split("/"))
    }
    report(files=files)


class ProgressLines(tqdm):
    def __init__(self, initial: int = 0, **_: Any) -> None:
        super().__init__(disable=True)  # type: ignore[no-untyped-call]
        self.done = initial

    def update(self, n: float | None = 1) -> None:
        self.done += int(n or 0)
        report(done=self.done)


def download(repo: str, path: str, size: int, sha256: str, target: Path) -> None:
    """Not by hf_hub_download, which starts afresh after an interruption and checks no hash."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Named by its content, so that the start of one version never gets the end of another.
    part = target.with_name(f"{target.name}.{sha256[:12] or size}.part")
    with part.open("a+b", buffering=0) as file:
        try:
            if (had := file.tell()) < size:
                url, headers = hf_hub_url(repo, path), build_hf_headers()
                http_get(url, file, resume_size=had, headers=headers, tqdm_class=ProgressLines)
        except HfHubHTTPError:
            raise
        except httpx2.HTTPError as error:
            message = f"The download of {target.name} stopped ({reason(error)})."
            fail(f"{message} Run again to carry on.", unavailable=not file.tell())
        os.fsync(file.fileno())
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if part.stat().st_size != size or sha256 not in ("", digest):
        part.unlink()
        fail(
            f"{target.name} arrived damaged, and was deleted. Run again to retry.",
            unavailable=False,
        )
    part.replace(target)


def reason(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def main(command: str, repo: str, path: str, *rest: str) -> None:
    try:
        if command == "list":
            list_files(repo, path)
        else:
            download(repo, path, int(rest[0]), rest[1], Path(rest[2]))
    except HfHubHTTPError as error:
        status = error.response.status_code
        cure = "Check the name; a gated or private model needs HF_TOKEN."
        if status == 429 or status >= 500:
            cure = "Try again later."
        fail(f"Hugging Face did not give {repo} (HTTP {status}). {cure}", unavailable=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
