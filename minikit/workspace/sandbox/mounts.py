"""Builds the file system that a command sees. It is part of the supervisor.

Unlike Landlock, a mount stops chmod, and can protect or hide a path inside a writable folder.
"""

import os
import struct

from minikit.common.kernel import CLONE_NEWNS, call

MS_NOSUID, MS_REMOUNT = 2, 32
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH, AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH = 1, 4
READ_ONLY, NO_DEVICES = 1, 4

DEVICES = [b"/dev/null", b"/dev/zero", b"/dev/full", b"/dev/random", b"/dev/urandom", b"/dev/tty"]
DEVICE_LINKS = {
    b"ptmx": b"pts/ptmx",
    b"fd": b"/proc/self/fd",
    b"stdin": b"/proc/self/fd/0",
    b"stdout": b"/proc/self/fd/1",
    b"stderr": b"/proc/self/fd/2",
}

# A layer is one of these kinds, the path whose contents it shows, and where it shows them.
WRITABLE = "writable"
DISCARDING = "discarding"  # takes writes and forgets them, or else is read-only
VISIBLE = "visible"  # read-only
PROTECTED = "protected"  # read-only, and shows what the layers before it put there
EMPTY = "empty"  # a folder or a file with nothing in it
UNREADABLE = "unreadable"  # as EMPTY, but opening a file fails
AGAIN = "again"  # what the layers before it put at its source
LINK = "link"  # a symbolic one, if nothing is there
Layer = tuple[str, bytes, bytes]


def mount_new(kind: bytes, target: bytes, options: bytes | None = None) -> None:
    call("mount", kind, target, kind, MS_NOSUID, options)


def prepare_store(store: bytes, overlays: dict[bytes, bytes]) -> list[bytes]:
    """Makes what all commands share. Returns the folders of the overlays that could be made."""
    for name in (b"dev", b"shm", b"discarded"):
        os.makedirs(store + b"/" + name, exist_ok=True)
    mount_new(b"tmpfs", store + b"/shm")
    mount_new(b"tmpfs", store + b"/dev", b"mode=755")
    for name in (b"pts", b"shm"):
        os.mkdir(store + b"/dev/" + name)
    mount_new(b"devpts", store + b"/dev/pts", b"newinstance,ptmxmode=0666")
    for device in filter(os.path.exists, DEVICES):
        _attach(_copy(device, READ_ONLY), store + device)  # root owns them, and could chmod them
    for name, target in DEVICE_LINKS.items():
        os.symlink(target, store + b"/dev/" + name)
    return [folder for lower, folder in overlays.items() if _overlay(lower, folder)]


def refresh(overlay: bytes) -> None:
    """Has it forget the names that it has looked up, so that it shows what the user has changed."""
    call("mount", None, overlay + b"/merged", None, MS_REMOUNT | MS_NOSUID, None)


def arrange(layers: list[Layer], pinned: list[bytes], store: bytes) -> None:
    """Everything is read-only but for what `layers`, outermost first, say."""
    call("unshare", CLONE_NEWNS)
    if any(kind == DISCARDING for kind, _, _ in layers):
        mount_new(b"tmpfs", store + b"/discarded")
    trees: dict[int, int] = {}  # by the number of their layer
    to_seal: list[int] = []  # the empty folders, once the mount points in them have been made
    try:
        # The sources are copied first, since one layer may cover the source of the next.
        for number, layer in enumerate(layers):
            if layer[0] in (WRITABLE, DISCARDING, VISIBLE):
                trees[number] = _source(layer, b"%s/discarded/%d" % (store, number))
        for path in pinned:
            # A mount point cannot be renamed. This one gets covered, so files can still cross it.
            _attach(_copy(path), path)
        if (WRITABLE, b"/", b"/") not in layers:
            _restrict(AT_FDCWD, b"/", READ_ONLY, AT_RECURSIVE)

        for number, (kind, source, target) in enumerate(layers):
            if number in trees:
                _attach(trees.pop(number), target)
            elif kind == AGAIN:
                _attach(_copy(source), target)
            elif kind == LINK:
                if not os.path.lexists(target):
                    os.makedirs(os.path.dirname(target), exist_ok=True)
                    os.symlink(source, target)
            elif not os.path.lexists(target):
                continue  # an earlier layer hides it
            elif kind == PROTECTED:
                _attach(_copy(target, READ_ONLY), target)
            elif os.path.isdir(target):
                mount_new(b"tmpfs", target, b"mode=755")
                to_seal.append(os.open(target, os.O_PATH))
            else:
                _attach(_copy(b"/dev/null", READ_ONLY | NO_DEVICES * (kind == UNREADABLE)), target)
        for folder in to_seal:
            _restrict(folder, b"", READ_ONLY, AT_EMPTY_PATH)
    finally:
        for descriptor in (*trees.values(), *to_seal):
            os.close(descriptor)


def _source(layer: Layer, spare_folder: bytes) -> int:
    kind, source, target = layer
    if kind == DISCARDING and _overlay(source, spare_folder):
        return _copy(spare_folder + b"/merged")
    if kind == WRITABLE or target == b"/dev":  # which may need a mount point made in it
        return _copy(source)
    return _copy(source, READ_ONLY)


def _overlay(lower: bytes, folder: bytes) -> bool:
    """Shows `lower` at `folder`/merged, and keeps what is written there in `folder`."""
    if not os.path.isdir(lower):
        return False
    ends: list[int] = []
    try:
        for name in (b"/upper", b"/work", b"/merged"):
            os.makedirs(folder + name, exist_ok=True)
        # They go by descriptor, since a comma or a colon in a name would be taken for syntax.
        for path in (lower, folder + b"/upper", folder + b"/work"):
            ends.append(os.open(path, os.O_PATH))
        options = b"lowerdir=/proc/self/fd/%d,upperdir=/proc/self/fd/%d,workdir=/proc/self/fd/%d"
        # Unless it is volatile, its end would flush the whole disk.
        options += b",volatile,index=off" + b",userxattr" * bool(os.geteuid())
        mount_new(b"overlay", folder + b"/merged", options % tuple(ends))
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)
    return True


def _copy(path: bytes, restrictions: int = 0) -> int:
    flags = OPEN_TREE_CLONE | AT_RECURSIVE | AT_SYMLINK_NOFOLLOW | os.O_CLOEXEC
    try:
        tree = call("open_tree", AT_FDCWD, path, flags)
    except OSError as error:
        raise OSError(f"{os.fsdecode(path)}: {error}") from None
    if restrictions:
        _restrict(tree, b"", restrictions, AT_EMPTY_PATH | AT_RECURSIVE)
    return tree


def _restrict(start: int, path: bytes, restrictions: int, flags: int) -> None:
    change = struct.pack("4Q", restrictions, 0, 0, 0)
    call("mount_setattr", start, path, flags, change, len(change))


def _attach(tree: int, target: bytes) -> None:
    try:
        if not os.path.lexists(target):
            if os.path.isdir(tree):
                os.makedirs(target, exist_ok=True)
            else:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.close(os.open(target, os.O_CREAT))
        call("move_mount", tree, b"", AT_FDCWD, target, MOVE_MOUNT_F_EMPTY_PATH)
    except OSError as error:
        raise OSError(f"{os.fsdecode(target)}: {error}") from None
    finally:
        os.close(tree)
