"""What the name of a local model stands for, and where its weights are kept."""

import mmap
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from minikit.common.paths import home
from minikit.models.model import Model
from typedefs import ModelOptions, SetupError

# Memory is taken for the whole window, and a processor is slow to read a longer prompt.
USUAL_WINDOW = 16_384
# The most wanted comes first. Four bits lose little, and are half the size of eight.
QUANTISATIONS = ("q4_k_m", "q4_k", "q4_0", "q5_k", "q8_0", "")
# The window is stated near the start of a file, though it may follow the vocabulary.
HEADER_BYTES = 64_000_000
_SEGMENT = r"\w[\w.-]*"


class Source(NamedTuple):
    """A repository on Hugging Face, and perhaps one of its files."""

    repo: str
    file: str = ""

    def folder(self, environ: Mapping[str, str]) -> Path:
        cache = environ.get("XDG_CACHE_HOME") or home(environ) / ".cache"
        return Path(cache, "mini-agent", "models", self.repo)

    def on_disk(self, environ: Mapping[str, str]) -> Path | None:
        """A file gets its final name only once it is whole."""
        folder = self.folder(environ)
        file = self.file or best_file(path.name for path in folder.glob("*.gguf"))
        return folder / file if file and (folder / file).is_file() else None


# It is trained on tool use, answers without a long spell of thinking, and suits a laptop.
DEFAULT = Source("unsloth/Qwen3-4B-Instruct-2507-GGUF", "Qwen3-4B-Instruct-2507-Q4_K_M.gguf")
FALLBACK = Source("HuggingFaceTB/SmolLM2-1.7B-Instruct")


def local_model(name: str, options: ModelOptions, environ: Mapping[str, str]) -> Model:
    """Until its weights are on disk, its window is a guess."""
    weights = find_weights(name, environ)
    trained = _trained_window(weights) if weights else USUAL_WINDOW
    window = options.context_window or min(trained, USUAL_WINDOW)
    id = weights.stem if weights else name
    free = replace(options, input_price=0, output_price=0)
    return Model(name, "local", id, window, free, environ, tool_calling=False, weights=weights)


def sources(name: str) -> list[Source]:
    """Where to get the model, in the order to try."""
    if name == "local":
        return [DEFAULT, FALLBACK]
    match = re.fullmatch(rf"local/({_SEGMENT}/{_SEGMENT})(?:/((?:{_SEGMENT}/)*{_SEGMENT}))?", name)
    if not match or match[1].endswith(".gguf") or not (match[2] or ".gguf").endswith(".gguf"):
        raise SetupError(
            f"{name} names neither a file that exists nor a repository. Write local/PATH.gguf, "
            "local/OWNER/REPO or local/OWNER/REPO/FILE.gguf."
        )
    return [Source(match[1], match[2] or "")]


def find_weights(name: str, environ: Mapping[str, str]) -> Path | None:
    """None if they have yet to be downloaded."""
    path = Path(re.sub("^~(?=/)", lambda _: str(home(environ)), name.removeprefix("local/")))
    if path.suffix == ".gguf" and path.is_file():
        return path.absolute()
    return next(filter(None, (source.on_disk(environ) for source in sources(name))), None)


def best_file(names: Iterable[str]) -> str | None:
    """Picks a repository's file. Image encoders, and models in several parts, do not count."""
    usable = [name for name in sorted(names) if name.endswith(".gguf")]
    usable = [name for name in usable if not re.search(r"mmproj|imatrix|-\d{5}-of-", name)]
    return next((name for kind in QUANTISATIONS for name in usable if kind in name.lower()), None)


def _trained_window(path: Path) -> int:
    """It is found by searching, since a parser takes seconds to get through the vocabulary."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            key = re.compile(rb"\.context_length[\x04\x0a]\0\0\0(....)", re.DOTALL)  # 32 or 64 bits
            if data[:4] == b"GGUF" and (match := key.search(data, 0, HEADER_BYTES)):
                return int.from_bytes(match[1], "little")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except ValueError:  # an empty file cannot be mapped
        pass
    raise SetupError(f"{path} is not a language model in GGUF format. Replace it, or name another.")
