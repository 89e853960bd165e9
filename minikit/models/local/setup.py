"""Gets a local model ready: installs llama.cpp, downloads the weights, and converts them."""

import asyncio
import json
import os
import re
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from minikit.common.checkout import has_extra, how_to_install, may_install
from minikit.models.local import weights
from minikit.models.local.processes import Program, find_server, install
from minikit.models.local.weights import Source
from typedefs import Ask, Emit, Json, Notice, Progress, Question, SetupError

HUB = Path(__file__).with_name("hub.py")
CONVERTER = Path(__file__).with_name("convert.py")
CONVERTIBLE = r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct"
CHECKPOINT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
CONVERTED_SHARE = 0.54  # of a checkpoint's size: 8.5 bits a weight, from 16
GET_SERVER = "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`"
GET_ENGINE = (
    f"Local models need llama.cpp. Put its llama-server on the PATH, as with {GET_SERVER}. "
    f"Or compile it. {how_to_install('local')}"
)
BUILD = "compile llama.cpp, which takes some minutes (a llama-server on the PATH would avoid that)"
COMPILING = (
    "Compiling llama.cpp, which takes some minutes. To avoid that, put its llama-server on the "
    f"PATH, as with {GET_SERVER}."
)


class Unavailable(SetupError):
    """The hub cannot be reached, or will not give this model."""


class RemoteFile(NamedTuple):
    path: str
    size: int
    sha256: str  # empty for a small file, for which the hub gives none


def has_engine(environ: Mapping[str, str]) -> bool:
    return bool(find_server(environ)) or has_extra("local")


class Setup:
    """With an `ask`, nothing is downloaded without the user's consent."""

    def __init__(self, environ: Mapping[str, str], emit: Emit, ask: Ask | None) -> None:
        self._environ = environ
        self._emit = emit
        self._ask = ask

    async def ready(self, name: str) -> None:
        if not has_engine(self._environ) and not may_install(self._environ):
            raise SetupError(GET_ENGINE)
        if weights.find_weights(name, self._environ) is None:
            await self._obtain_any(weights.sources(name))
            return
        if not has_engine(self._environ):
            await self._consent(f"To run {name}, {BUILD}?")
        await self._install_engine()

    async def _obtain_any(self, sources: list[Source]) -> None:
        try:
            for source, fallback in zip(sources, [*sources[1:], None], strict=True):
                try:
                    return await self._obtain(source)
                except Unavailable as error:
                    if fallback is None:
                        raise
                    cause = str(error).partition(". ")[0]
                    self._emit(Notice(f"{cause}. Trying {fallback.repo}, which is much weaker."))
        except OSError as error:
            raise SetupError(
                f"Cannot store the model: {error}. Mend that, or point XDG_CACHE_HOME elsewhere."
            ) from None

    async def _obtain(self, source: Source) -> None:
        listed = (await self._run_hub("list", source.repo, os.path.dirname(source.file)))["files"]
        files = _wanted(source, {path: RemoteFile(path, *facts) for path, facts in listed.items()})
        folder, size = source.folder(self._environ), sum(file.size for file in files)
        needs_converting = len(files) > 1
        what = f"{source.repo} ({_in_words(size)}) to {folder}"
        if needs_converting and not has_extra("convert") and not may_install(self._environ):
            raise SetupError(
                f"{source.repo} must be converted to GGUF, which needs the `convert` extra. "
                f"It compiles nothing. {how_to_install('convert')}"
            )
        also = "" if has_engine(self._environ) else f", and {BUILD}"
        await self._consent(f"Download {what}{also}?")
        await self._install_engine()
        if needs_converting and not has_extra("convert"):
            self._emit(Notice("Installing gguf and numpy, to convert the model."))
            await install("convert", self._environ, self._emit)
        async with self._locked(folder):
            if source.on_disk(self._environ):  # another run got it while this one waited
                return
            _require_space(folder, size * (1 + CONVERTED_SHARE * needs_converting))
            self._emit(Notice(f"Downloading {what}."))
            place = folder / "checkpoint" if needs_converting else folder
            for file in files:
                if not (target := place / file.path).exists():
                    await self._run_hub("get", source.repo, *file, target, file=file)
            if needs_converting:
                await self._convert(place, folder / f"{folder.name}-Q8_0.gguf")

    async def _run_hub(self, *arguments: object, file: RemoteFile | None = None) -> Json:
        """The program's last report. `file` is the one whose progress is shown."""
        token = self._environ.get("HF_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise SetupError("HF_TOKEN holds characters that no token has. Copy it again.")
        # A mirror may fetch a whole file before it sends any.
        defaults = {"HF_HUB_DOWNLOAD_TIMEOUT": "300", "HF_HUB_DISABLE_TELEMETRY": "1"}
        hub = Program()
        report: Json = {}
        try:
            await hub.start(HUB, *arguments, environ={**defaults, **self._environ})
            while line := await hub.receive():
                report = json.loads(line)
                if file and "done" in report:
                    title = f"Downloading {os.path.basename(file.path)}"
                    self._emit(Progress(title, min(report["done"], file.size), file.size))
            if complaint := await hub.complaint():
                raise SetupError(f"The download failed ({complaint}). Mend that, and run again.")
        finally:
            await hub.stop()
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
            self._emit(Notice(COMPILING))
        # Also when it is there already, since the lock may have changed.
        await install("local", self._environ, self._emit)

    async def _convert(self, checkpoint: Path, target: Path) -> None:
        part = target.with_suffix(".part")
        converter = Program()
        try:
            await converter.start(CONVERTER, checkpoint, part, environ=self._environ)
            while line := await converter.receive():
                self._emit(Progress("Converting to GGUF", *map(int, line.split())))
            if complaint := await converter.complaint():
                raise SetupError(
                    f"Could not convert the model ({complaint}). Delete {checkpoint} and run again."
                )
        finally:
            await converter.stop()
        with part.open("rb") as file:
            await asyncio.to_thread(os.fsync, file.fileno())
        part.replace(target)
        await asyncio.to_thread(shutil.rmtree, checkpoint)

    @asynccontextmanager
    async def _locked(self, folder: Path) -> AsyncIterator[None]:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock")
        if not _try_lock(lock):
            self._emit(Notice(f"Waiting for another run, which is downloading to {folder}."))
            while not _try_lock(lock):
                await asyncio.sleep(0.1)
        try:
            yield
        finally:
            lock.release()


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


def _try_lock(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _in_words(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
