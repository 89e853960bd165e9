"""Turns a layout into the mounts and Landlock rules that the supervisor applies."""

import os
from collections.abc import Iterable, Mapping

from minikit.common.paths import folders_of, is_within
from minikit.host.shell.sandbox import mounts
from minikit.host.shell.sandbox.layout import Layout, outermost

TMP, SHARED_MEMORY = "/tmp", "/dev/shm"


def with_mounts(layout: Layout, store: str, overlays: Mapping[str, str]) -> dict[str, object]:
    """`overlays` gives, for each of the user's caches, the folder to show in its place."""
    writable = layout.writable
    private = {TMP: f"{store}/tmp", SHARED_MEMORY: f"{store}/shm", **overlays}
    private = {path: source for path, source in private.items() if not is_within(path, writable)}
    lent = _lent_from_tmp(layout) if TMP in private else []
    kept = layout.protected | layout.unwritable
    links = set(filter(os.path.islink, layout.unreadable))
    hidden = layout.hidden | {store}

    # Of two layers at one path, the later wins.
    write = mounts.DISCARDING if layout.is_trial else mounts.WRITABLE
    layers = [(mounts.VISIBLE, f"{store}/dev", "/dev")]
    layers += [(mounts.VISIBLE, path, path) for path in lent]
    layers += [(write, source, path) for path, source in private.items()]
    layers += [(write, path, path) for path in writable]
    layers += [(mounts.PROTECTED, "", p) for p in kept | links if is_within(p, writable)]
    layers += [(mounts.PROTECTED, "", p) for p in writable if is_within(p, layout.unwritable)]
    layers += [(mounts.EMPTY, "", path) for path in hidden]
    layers += [(mounts.UNREADABLE, "", path) for path in layout.unreadable - links]
    layers.sort(key=lambda layer: layer[2].rstrip("/").count("/"))
    if layout.is_fenced:  # last, so that a link swapped into their paths finds all else hidden
        layers.sort(key=lambda layer: layer[0] == mounts.PROTECTED)

    # Renaming a folder above a denied path would take it out from under its rule.
    above = {parent for path in kept | hidden | layout.unreadable for parent in folders_of(path)}
    pinned = sorted(path for path in above - set(writable) if is_within(path, writable))
    # Landlock's rule for /tmp also covers what is lent to it, where sockets of the user's may be.
    shared = [TMP] if lent else []
    return {
        "layers": [(kind, os.fsencode(source), os.fsencode(path)) for kind, source, path in layers],
        "pinned": _encoded(pinned),
        "writable": _encoded({*writable, *private} - {*shared}),
        "shared": _encoded(shared),
        "readable": [],
        "unreadable": [],
        "unwritable": [],
    }


def without_mounts(layout: Layout, temporary: str) -> dict[str, object]:
    """For Landlock alone. It cannot discard writes, so a trial may write only in `temporary`."""
    writable = [temporary] if layout.is_trial else layout.writable
    kept = layout.unwritable | {path for path in layout.protected if path.endswith("/.git")}
    return {
        "writable": _encoded(p for p in writable if not is_within(p, layout.unwritable)),
        "shared": _encoded([] if layout.is_trial else [SHARED_MEMORY]),
        "readable": _encoded(layout.writable),
        "unreadable": _encoded(layout.unreadable | layout.hidden),
        "unwritable": _encoded(kept),
    }


def _lent_from_tmp(layout: Layout) -> list[str]:
    """The entries of the real /tmp that hold the project, the home, or a program on PATH."""
    needed = [path for path in (*layout.needed, *layout.writable) if path.startswith(f"{TMP}/")]
    entries = outermost({"/".join(path.split("/")[:3]) for path in needed} - {f"{TMP}/"})
    return [path for path in entries if path not in layout.writable and os.path.exists(path)]


def _encoded(paths: Iterable[str]) -> list[bytes]:
    return [os.fsencode(path) for path in paths]
