"""Turns a layout into the mounts, Landlock rules and filters that the supervisor applies."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from minikit.common import kernel
from minikit.common.paths import folders_of, is_within
from minikit.workspace.sandbox import calls, mounts
from minikit.workspace.sandbox.backends import Connection
from minikit.workspace.sandbox.layout import Layout, View
from minikit.workspace.sandbox.toolchains import SHARED_MEMORY, TMP, is_users

ON_DEVICES = [(path, kernel.ON_FILES) for path in (*mounts.DEVICES, b"/dev/ptmx", b"/dev/pts")]

Layer = tuple[str, str, str]


def rules_for(layout: Layout, connection: Connection) -> dict[str, object]:
    backend = connection.backend
    rules = _with_mounts(layout, connection) if layout.has_mounts else _without_mounts(layout)
    listening = calls.listening_filter(backend, bool(layout.places))
    return rules | {
        "refusing": calls.refusing_filter(backend, layout.has_listener),
        "listening": listening if layout.has_listener else b"",
        "is_dry_run": layout.is_dry_run,
        "layout": ascii(vars(layout)),  # so that another layout gets another listener
    }


def temporary_folder(layout: Layout) -> str:
    """Where a dry run cannot have an overlay, its files are kept apart from the others'."""
    if layout.has_mounts or not layout.is_dry_run:
        return layout.home.scratch
    os.makedirs(folder := f"{layout.home.scratch}/dry-run", exist_ok=True)
    return folder


def _with_mounts(layout: Layout, connection: Connection) -> dict[str, object]:
    view, home, writable, store = layout.view, layout.home, layout.view.writable, connection.store
    private = {TMP: home.tmp, SHARED_MEMORY: f"{store}/shm", **home.mounted}
    private = {path: source for path, source in private.items() if not is_within(path, writable)}
    uncovered = [folder for root, folder in home.private.items() if root not in home.mounted]
    private |= {folder: folder for folder in (*uncovered, home.pythons, home.tmp)}  # where they are
    kept = layout.protected | layout.unwritable
    unreadable = layout.unreadable.difference(layout.tracked)
    links = set(filter(os.path.islink, unreadable))
    hidden = {path for path in view.hidden if view.shows(os.path.dirname(path))} - private.keys()
    hidden |= {store, *_beside_project(view), *(view.lent - view.places.keys())}

    # Of two layers at one path, the later wins.
    write = mounts.DISCARDING if layout.is_dry_run else mounts.WRITABLE
    layers: list[Layer] = [(mounts.VISIBLE, f"{store}/dev", "/dev")]
    layers += [(write, source, path) for path, source in private.items()]
    layers += [(mounts.EMPTY, "", path) for path in sorted(hidden)]
    if home.toolchains.home != home.user:
        layers.append((mounts.LINK, home.user, home.toolchains.home))
    layers += _shown(view, connection.overlaid, write)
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
        "pinned": sorted(map(os.fsencode, [*pinned, *_make_mount_points(view)])),
        "allowed": _allowing(sorted({*writable, *private}), kernel.IN_FOLDERS) + ON_DEVICES,
        "judges_reading": False,
    }


def _shown(view: View, overlaid: Collection[str], write: str) -> Iterator[Layer]:
    home = view.home
    for path in view.read_only:
        if path in overlaid:
            yield write, f"{home.overlays[path]}/merged", path
        elif path in home.mounted:  # tools must still be able to write there
            yield mounts.DISCARDING, path, path
        elif os.path.exists(path) and not (path in home.overlays and path in home.stores):
            yield mounts.VISIBLE, os.path.realpath(path), path


def _beside_project(view: View) -> Iterator[str]:
    """The home's folders that hold the project. What is put there is meant for the user."""
    home = view.home
    for path in view.projects:
        name = path.removeprefix(f"{home.user}/").partition("/")[0]
        top = f"{home.user}/{name}"
        if is_users(name) and top not in view.projects and is_within(top, home.mounted):
            yield top


def _make_mount_points(view: View) -> list[str]:
    """Returns the private folders that stand above the writable ones."""
    home = view.home
    for entry in view.lent.difference(view.places):
        with suppress(FileExistsError):
            os.mkdir(home.tmp + entry.removeprefix(TMP))
    above = {folder for path in view.projects for folder in folders_of(path)}
    inside = [path for path in above - home.mounted.keys() if is_within(path, home.mounted)]
    return list(map(home.make_folder, inside))


def _without_mounts(layout: Layout) -> dict[str, object]:
    """Landlock alone cannot discard writes, so a dry run may not write in the project."""
    view, home = layout.view, layout.home
    for path in (*layout.shown, *view.writable):
        home.link(path)
    private = [home.pythons, *home.private.values()]
    writable = [temporary_folder(layout)] if layout.is_dry_run else view.writable
    writable = [path for path in (*writable, *private) if not is_within(path, layout.unwritable)]
    readable = ["/", *view.writable, *private, *view.read_only, *home.clean_settings]
    hidden = {*layout.unreadable, *view.hidden}
    kept = layout.unwritable | {path for path in layout.protected if path.endswith("/.git")}
    shared = [SHARED_MEMORY]
    if layout.has_listener:  # it guards what is in these
        hidden = {path for path in hidden if not is_within(path, [*view.writable, TMP])}
        kept, shared = set(), [*shared, TMP]
    allowed = _allowing(writable, kernel.IN_FOLDERS, but=hidden | kept) + ON_DEVICES
    if not layout.is_dry_run:
        allowed += _allowing(shared, kernel.IN_FOLDERS & ~kernel.RESOLVE_UNIX)
    if hidden:
        allowed += _allowing(readable, kernel.READ_FILE, but=hidden)
    return {"allowed": allowed, "judges_reading": bool(hidden)}


def _allowing(tops: list[str], rights: int, but: Collection[str] = ()) -> list[tuple[bytes, int]]:
    return [(path, rights) for top in tops for path in all_but(but, top)]


def all_but(excepted: Collection[str], folder: str) -> list[bytes]:
    """Landlock can only allow, so a path is denied by allowing all that lies beside it."""
    if folder in excepted:
        return []
    inside = [path for path in excepted if is_within(path, [folder])]
    if not inside:
        return [os.fsencode(folder)]
    try:
        entries = [entry.path for entry in os.scandir(folder) if not entry.is_symlink()]
    except OSError:
        return []
    return [path for entry in entries for path in all_but(inside, entry)]
