"""Vectors of the passages' meanings, made in the background. It needs the embeddings extra."""

import io
import os
import sqlite3
import threading
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from minikit.servers.search.index import CANDIDATES, connect
from typedefs import Emit, Notice, Progress

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WEIGHTS = "onnx/model_quantized.onnx"  # int8
DIMENSIONS = 384
MAX_TOKENS = 256
BATCH = 32
CLOSING_SECONDS = 2


class _Model:
    def __init__(self, folder: Path, environ: Mapping[str, str], emit: Emit) -> None:
        """It blocks, and downloads the model unless `folder` has it."""
        # onnxruntime reads this at import, and only from the process's own environment.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        from tokenizers import Tokenizer

        weights = _fetch(WEIGHTS, folder, environ, emit)
        self._tokenizer = Tokenizer.from_file(_fetch("tokenizer.json", folder, environ, emit))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the other cores are for the user's work
        self._session = onnxruntime.InferenceSession(weights, options)

    def embed(self, text: str) -> Any:
        """One text at a time: in a quantised batch, each would alter the others' vectors."""
        ids = np.array([self._tokenizer.encode(text.strip()).ids], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        vector = self._session.run(None, inputs)[0][0].mean(axis=0)
        return (vector / np.linalg.norm(vector)).astype(np.float32)


def _fetch(name: str, folder: Path, environ: Mapping[str, str], emit: Emit) -> str:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            total, initial = options.get("total"), options.get("initial", 0)
            super().__init__(total=total, initial=initial, file=io.StringIO(), disable=False)

        def update(self, n: int = 1) -> None:
            super().update(n)
            if self.total:
                emit(Progress("Downloading the search model", min(self.n, self.total), self.total))

    with suppress(FileNotFoundError):
        return hf_hub_download(REPOSITORY, name, cache_dir=folder, local_files_only=True)
    endpoint = environ.get("HF_ENDPOINT")
    return hf_hub_download(
        REPOSITORY, name, cache_dir=folder, endpoint=endpoint, token=False, tqdm_class=Bar
    )


class Embeddings:
    """Follows one index from a thread of its own. It answers nothing until it has caught up."""

    def __init__(self, file: Path, models: Path, environ: Mapping[str, str], emit: Emit) -> None:
        self.settled = threading.Event()  # it has caught up once, or given up
        self.has_failed = False
        self._emit = emit
        self._model: _Model | None = None
        # The first len(_ids) rows of _vectors are in use. Rows are only ever added.
        self._ids: list[int] = []
        self._vectors = np.empty((BATCH, DIMENSIONS), np.float32)
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, args=(file, models, environ), daemon=True)
        self._thread.start()

    def similarities(
        self, query: str, among: set[int] | None, also: Iterable[int]
    ) -> dict[int, float]:
        """The cosine of the nearest passages, and of those in `also` that have a vector."""
        self._wake.set()
        if self._model is None or not self.settled.is_set():
            return {}
        with self._lock:
            ids, vectors = np.array(self._ids), self._vectors[: len(self._ids)]
        # `@` would use threads, which are slow when the cores are busy.
        cosines = np.einsum("ij,j->i", vectors, self._model.embed(query))
        if among is not None:
            inside = np.isin(ids, list(among))
            ids, cosines = ids[inside], cosines[inside]
        wanted = np.isin(ids, list(also))
        wanted[np.argsort(-cosines)[:CANDIDATES]] = True
        return dict(zip(ids[wanted].tolist(), cosines[wanted].tolist(), strict=True))

    def forget(self, number: int) -> None:
        """Keeps a passage that is gone from crowding out the others."""
        with self._lock, suppress(ValueError):
            self._vectors[self._ids.index(number)] = 0

    def _run(self, file: Path, models: Path, environ: Mapping[str, str]) -> None:
        try:
            model = self._model = _Model(models, environ, self._emit)
            if not self._is_closed:
                with closing(connect(file)) as database:
                    self._follow(database, model)
        except Exception as error:  # the hub, the runtime and the tokenizer share no base class
            self._model, self.has_failed = None, True
            reason = str(error).partition("\n")[0]
            self._emit(Notice(f"Search uses words alone, as its embeddings failed: {reason}"))
        finally:
            self.settled.set()

    def _follow(self, database: sqlite3.Connection, model: _Model) -> None:
        with database:
            database.execute(
                "DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM passages)"
            )
        while not self._is_closed:
            if not self._take_batch(database, model):
                self.settled.set()
                self._wake.wait()
                self._wake.clear()

    def _take_batch(self, database: sqlite3.Connection, model: _Model) -> bool:
        """Ids only rise, and a vector is stored under its text's digest, so it outlives edits."""
        rows = database.execute(
            "SELECT id, digest, text, vector FROM passages LEFT JOIN vectors USING (digest)"
            " WHERE id > ? ORDER BY id LIMIT ?",
            (self._ids[-1] if self._ids else 0, BATCH),
        ).fetchall()
        made = []
        for number, digest, text, vector in rows:
            if self._is_closed:
                break
            if not isinstance(vector, bytes) or len(vector) != DIMENSIONS * 4:
                vector = model.embed(text).tobytes()
                made.append((digest, vector))
            self._append(number, vector)
        with database:
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", made)
        return bool(rows)

    def _append(self, number: int, vector: bytes) -> None:
        with self._lock:
            if len(self._ids) == len(self._vectors):
                self._vectors = np.concatenate([self._vectors, np.empty_like(self._vectors)])
            self._vectors[len(self._ids)] = np.frombuffer(vector, np.float32)
            self._ids.append(number)

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join(CLOSING_SECONDS)  # a download cannot be stopped
