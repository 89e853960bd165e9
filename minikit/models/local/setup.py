"""Gets a local model ready: installs llama.cpp, downloads the weights, and converts them."""

import asyncio
import fcntl
import importlib
import json
import os
import re
import shutil
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from subprocess import STDOUT
from typing import IO, NamedTuple

from minikit.common.checkout import INSTALLER, has_extra, how_to_install, may_install
from minikit.models.catalogue import NO_MODEL
from minikit.models.local import weights
from minikit.models.local.processes import find_server, run_script
from minikit.models.local.weights import DEFAULT, FALLBACK, Source
from minikit.models.model import Model
from typedefs import Ask, Emit, Json, Notice, Progress, Question, SetupError

HUB = Path(__file__).with_name("hub.py")
CONVERTER = Path(__file__).with_name("convert.py")
CONVERTIBLE = r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct"
CHECKPOINT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
CONVERTED_SHARE = 0.54  # of a checkpoint's size: 8.5 bits a weight, from 16
BUILD_STEP = r"\s*\[ *(\d+)(?:/(\d+)|%)\]"  # Ninja's [12/345], or Make's [ 12%]
LAST_LINES = 25  # pip's own account of a failure takes about half
GET_SERVER = (
    "Put its llama-server on the PATH, outside the project, as with `brew install llama.cpp` or "
    "`conda install -c conda-forge llama.cpp`."
)
GET_ENGINE = f"Local models need llama.cpp. {GET_SERVER} Or compile it. {how_to_install('local')}"
BUILD = "compile llama.cpp, which takes some minutes (a llama-server on the PATH would avoid that)"
OFFER = (
    "No API key is set. Download a small model and run it on this machine? It is "
    f"{DEFAULT.repo} (2.5 GB), or failing that {FALLBACK.repo} (3.4 GB)."
)
CURES = {
    "convert": "Check the network, and run again.",
    "local": "It needs a C++ compiler and the network. A llama-server on the PATH needs neither.",
}


class Unavailable(SetupError):
    """The hub cannot be reached, or will not give this model."""


class RemoteFile(NamedTuple):
    path: str
    size: int
    sha256: str  # empty for a small file, for which the hub gives none


class Setup:
    """With an `ask`, nothing is downloaded without the user's consent."""

    def __init__(self, environ: Mapping[str, str], emit: Emit, ask: Ask | None) -> None:
        self._environ = environ
        self._emit = emit
        self._ask = ask

    @property
    def _has_engine(self) -> bool:
        return bool(find_server(self._environ)) or has_extra("local")

    async def offer(self, model: Model) -> None:
        """Asks a user who has no key, once for everything, and before any use of the network."""
        if not self._has_engine and not may_install(self._environ):
            raise SetupError(f"{NO_MODEL} {GET_ENGINE}")
        ask, self._ask = self._ask, None
        if ask and not (model.weights and self._has_engine):
            text = "No API key is set. Use the local model?" if model.weights else OFFER
            detail = "" if self._has_engine else f"This will also {BUILD}."
            if not (await ask(Question("download", text, detail))).approved:
                raise SetupError(NO_MODEL)

    async def ready(self, name: str) -> None:
        if not self._has_engine and not may_install(self._environ):
            raise SetupError(GET_ENGINE)
        if weights.find_weights(name, self._environ):
            if not self._has_engine:
                await self._consent(f"To run {name}, {BUILD}?")
            await self._install_engine()
        else:
            try:
                await self._obtain(*weights.sources(name))
            except OSError as error:
                cure = "Mend that, or point XDG_CACHE_HOME elsewhere."
                raise SetupError(f"Cannot store the model: {error}. {cure}") from None
        path = weights.find_weights(name, self._environ)
        if name == "local" and path and path == FALLBACK.on_disk(self._environ):
            better = f"To try for a better one: --model local/{DEFAULT.repo}"
            self._emit(Notice(f"local is {path.stem}, which is weak. {better}"))

    async def _obtain(self, source: Source, fallback: Source | None = None) -> None:
        try:
            await self._download(source)
        except Unavailable as error:
            if fallback is None:
                raise
            cause = str(error).partition(". ")[0]
            self._emit(Notice(f"{cause}. Trying {fallback.repo}, which is much weaker."))
            await self._download(fallback)

    async def _download(self, source: Source) -> None:
        listed = (await self._run_hub("list", source.repo, os.path.dirname(source.file)))["files"]
        files = _wanted(source, {path: RemoteFile(path, *facts) for path, facts in listed.items()})
        folder, size = source.folder(self._environ), sum(file.size for file in files)
        needs_converting = len(files) > 1
        lacks_converter = needs_converting and not has_extra("convert")
        if lacks_converter and not may_install(self._environ):
            raise SetupError(
                f"{source.repo} must be converted to GGUF, which needs the `convert` extra. "
                f"It compiles nothing. {how_to_install('convert')}"
            )
        what = f"{source.repo} ({_in_words(size)}) to {folder}"
        also = "" if self._has_engine else f", and {BUILD}"
        await self._consent(f"Download {what}{also}?")
        await self._install_engine()
        if needs_converting and not has_extra("convert"):  # the `local` extra brings it too
            self._emit(Notice("Installing gguf and numpy, to convert the model."))
            await self.install("convert")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("a") as lock:
            if not _try_lock(lock):
                self._emit(Notice(f"Waiting for another run, which is downloading to {folder}."))
            while not _try_lock(lock):
                await asyncio.sleep(0.1)
            if source.on_disk(self._environ):  # another run got it while this one waited
                return
            _require_space(folder, size * (1 + CONVERTED_SHARE * needs_converting))
            self._emit(Notice(f"Downloading {what}."))
            place = folder / "checkpoint" if needs_converting else folder
            for file in files:
                if not (target := place / file.path).exists():
                    await self._run_hub("get", source.repo, *file, target)
            if needs_converting:
                await self._convert(place, folder / f"{folder.name}-Q8_0.gguf")

    async def _run_hub(self, *arguments: object) -> Json:
        token = self._environ.get("HF_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise SetupError("HF_TOKEN holds characters that no token has. Copy it again.")
        report: Json = {}

        def hear(line: str) -> None:
            report.update(json.loads(line))
            if progress := report.pop("progress", None):
                self._emit(Progress(*progress))

        # A mirror may fetch a whole file before it sends any.
        defaults = {"HF_HUB_DOWNLOAD_TIMEOUT": "300", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if complaint := await run_script([HUB, *arguments], {**defaults, **self._environ}, hear):
            raise SetupError(f"The download failed ({complaint}). Mend that, and run again.")
        if "error" in report:
            raise (Unavailable if report["unavailable"] else SetupError)(report["error"])
        return report

    async def _consent(self, text: str) -> None:
        if self._ask and not (await self._ask(Question("download", text))).approved:
            raise SetupError("Nothing was downloaded. Choose another model with --model.")

    async def _install_engine(self) -> None:
        if find_server(self._environ) or not may_install(self._environ):
            return
        if not has_extra("local"):
            text = f"Compiling llama.cpp, which takes some minutes but can be avoided. {GET_SERVER}"
            self._emit(Notice(text))
        # The installer runs even when the extra is there, since the lock may have changed.
        await self.install("local")

    async def install(self, extra: str) -> None:
        last_lines: deque[str] = deque(maxlen=LAST_LINES)

        def hear(line: str) -> None:
            if step := re.match(BUILD_STEP, line):
                self._emit(Progress("Compiling llama.cpp", int(step[1]), int(step[2] or 100)))
            if line:
                last_lines.append(line[:200])

        if await run_script([INSTALLER, extra], self._environ, hear, stderr=STDOUT):
            message = f"Could not install the `{extra}` extra. {CURES[extra]} Its last output:"
            raise SetupError("\n".join([message, *last_lines]))
        importlib.invalidate_caches()

    async def _convert(self, checkpoint: Path, target: Path) -> None:
        def hear(line: str) -> None:
            self._emit(Progress("Converting to GGUF", *map(int, line.split())))

        part = target.with_suffix(".part")
        if complaint := await run_script([CONVERTER, checkpoint, part], self._environ, hear):
            cure = f"Delete {checkpoint} and run again."
            raise SetupError(f"Could not convert the model ({complaint}). {cure}")
        with part.open("rb") as file:
            await asyncio.to_thread(os.fsync, file.fileno())
        part.replace(target)
        await asyncio.to_thread(shutil.rmtree, checkpoint)


def _wanted(source: Source, listed: dict[str, RemoteFile]) -> list[RemoteFile]:
    """One GGUF file, or the files of a checkpoint."""
    name = source.file or weights.best_file(listed)
    if name in listed:
        return [listed[name]]
    if source.file:
        raise Unavailable(f"{source.repo} has no file {source.file}. Check its name.")
    if re.fullmatch(CONVERTIBLE, source.repo) and listed.keys() >= set(CHECKPOINT_FILES):
        return [listed[name] for name in CHECKPOINT_FILES]
    raise Unavailable(
        f"{source.repo} has no model in a single GGUF file. Name a repository that has; "
        "most of their names end in -GGUF."
    )


def _require_space(folder: Path, size: float) -> None:
    partial = [*folder.rglob("*.part"), *folder.glob("checkpoint/*")]
    needed = size - sum(path.stat().st_size for path in set(partial))
    if needed > (free := shutil.disk_usage(folder).free):
        raise SetupError(
            f"The model needs {_in_words(needed)} in {folder}, which has {_in_words(free)} free. "
            "Make room, or point XDG_CACHE_HOME elsewhere."
        )


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _in_words(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
