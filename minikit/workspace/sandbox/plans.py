"""Turns a layout into the mounts and Landlock rules that the supervisor applies."""

import os
from collections.abc import Collection, Iterable, Iterator

from minikit.common.paths import folders_of, is_within
from minikit.workspace.sandbox import mounts
from minikit.workspace.sandbox.layout import Layout
from minikit.workspace.sandbox.toolchains import SHARED_MEMORY, TMP

Layer = tuple[str, str, str]


def with_mounts(layout: Layout, store: str, overlaid: Collection[str]) -> dict[str, object]:
    """`overlaid` are the toolchains whose overlays could be made."""
    view, home, writable = layout.view, layout.view.home, layout.writable
    private = {TMP: home.tmp, SHARED_MEMORY: f"{store}/shm", **home.mounted}
    private = {path: source for path, source in private.items() if not is_within(path, writable)}
    uncovered = [folder for root, folder in home.private.items() if root not in home.mounted]
    private |= {folder: folder for folder in (*uncovered, home.pythons, home.tmp)}  # where they are
    kept = layout.protected | layout.unwritable
    unreadable = layout.unreadable.difference(layout.bounds.tracked if layout.bounds else ())
    links = set(filter(os.path.islink, unreadable))
    hidden = {path for path in view.hidden if view.shows(os.path.dirname(path))} - private.keys()
    hidden |= {store, *view.beside, *(view.lent - view.places.keys())}

    # Of two layers at one path, the later wins.
    write = mounts.DISCARDING if layout.is_dry_run else mounts.WRITABLE
    layers: list[Layer] = [(mounts.VISIBLE, f"{store}/dev", "/dev")]
    layers += [(write, source, path) for path, source in private.items()]
    layers += [(mounts.EMPTY, "", path) for path in sorted(hidden)]
    if (user := home.toolchains.home) != home.real(user):
        layers.append((mounts.LINK, home.real(user), user))
    layers += _shown(layout, overlaid, write)
    layers += [(write, path, path) for path in writable]
    layers += [(mounts.PROTECTED, "", p) for p in kept | links if is_within(p, writable)]
    layers += [(mounts.PROTECTED, "", p) for p in writable if is_within(p, layout.unwritable)]
    layers += [(mounts.UNREADABLE, "", path) for path in unreadable - links]
    layers.sort(key=lambda layer: layer[2].rstrip("/").count("/"))
    if layout.is_confined:  # last, so that a link swapped into their paths finds all else hidden
        layers.sort(key=lambda layer: layer[0] == mounts.PROTECTED)
    if (alias := home.mounted_copy) and is_within(alias.copy, writable):
        layers.append((mounts.AGAIN, alias.copy, alias.original))

    # Renaming a folder above a denied path would take it out from under its rule, and renaming
    # one above the project would take that out from under the listener.
    above = {parent for path in kept | hidden | unreadable for parent in folders_of(path)}
    pinned = [path for path in above - set(writable) if is_within(path, writable)]
    return {
        "layers": [(kind, os.fsencode(source), os.fsencode(path)) for kind, source, path in layers],
        "pinned": _encoded(sorted([*pinned, *view.make_mount_points()])),
        "writable": _encoded(sorted({*writable, *private})),
        "shared": [],
        "readable": [],
        "unreadable": [],
        "unwritable": [],
    }


def _shown(layout: Layout, overlaid: Collection[str], write: str) -> Iterator[Layer]:
    view, home = layout.view, layout.view.home
    for path in view.shown:
        if path in overlaid:
            yield write, f"{home.overlays[path]}/merged", path
        elif path in home.mounted:  # tools must still be able to write there
            yield mounts.DISCARDING, path, path
        elif os.path.exists(path) and not (path in home.overlays and path in home.stores):
            yield mounts.VISIBLE, os.path.realpath(path), path


def without_mounts(layout: Layout, temporary: str) -> dict[str, object]:
    """For Landlock alone. It cannot discard writes, so a trial may not write in the project."""
    view, home = layout.view, layout.view.home
    private = [home.pythons, *home.private.values()]
    writable = [temporary] if layout.is_dry_run else layout.writable
    readable = [*layout.writable, *private, *view.shown, *home.clean_settings]
    hidden = {*layout.unreadable, *view.hidden}
    kept = layout.unwritable | {path for path in layout.protected if path.endswith("/.git")}
    shared = [SHARED_MEMORY]
    if layout.bounds:  # the listener guards what is in these
        hidden = {path for path in hidden if not is_within(path, [*layout.writable, TMP])}
        kept, shared = set(), [*shared, TMP]
    return {
        "writable": _encoded(p for p in writable + private if not is_within(p, layout.unwritable)),
        "shared": _encoded([] if layout.is_dry_run else shared),
        "readable": _encoded(readable),
        "unreadable": _encoded(hidden),
        "unwritable": _encoded(kept),
    }


def _encoded(paths: Iterable[str]) -> list[bytes]:
    return [os.fsencode(path) for path in paths]
