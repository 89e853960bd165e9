"""Asks git which files it sees, and for the bytes that it already holds.

Only `ls-files` and `cat-file` are used, in forms that never open a file of the working tree. So no
filter or line-ending rule comes into play, and nothing is written.
"""

import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from minikit.common.git import Git
from minikit.host.undo.versions import MAX_FILE_BYTES, SECOND_NS, blob_id, stamp

SUBMODULE_MODE = "160000"
BLOBS_AT_ONCE = 200

# These attributes can change a file's bytes on the way into git and leave its size the same.
UNCONVERTED = ":(attr:!filter !ident !working-tree-encoding)"
STATUS = re.compile(
    r"([^\0]*)\0  ctime: (\d+):(\d+)\n  mtime: (\d+):(\d+)\n"
    r"  dev: \d+\tino: (\d+)\n.*\n  size: (\d+).*\n"
)


@dataclass
class Listing:
    """By absolute path."""

    files: dict[str, str] = field(default_factory=dict)  # the blob in the index; "" if untracked
    repositories: list[str] = field(default_factory=list)  # submodules and others inside this one


def list_files(git: Git) -> Listing:
    output = git.run("ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard")
    listing, prefix = Listing(), os.path.join(git.root, "")
    for entry in os.fsdecode(output).split("\0")[:-1]:
        if entry.startswith("? "):
            mode, blob, name = "", "", entry[2:]
        else:
            fields, _, name = entry.partition("\t")
            _, mode, blob, _ = fields.split(" ")
        if mode == SUBMODULE_MODE or name.endswith("/"):
            listing.repositories.append(prefix + name.rstrip("/"))
        else:
            listing.files[prefix + name] = blob
    return listing


def stamps(git: Git, listing: Listing) -> dict[str, int]:
    """A file that still has its stamp holds just the bytes of its blob, and need not be read."""
    written = (git.folder / "index").stat().st_mtime_ns
    tracked = [path for path, blob in listing.files.items() if blob]
    blobs = "".join(f"{listing.files[path]}\n" for path in tracked).encode()
    answer = git.run("cat-file", "--buffer", "--batch-check=%(objectsize)", feed=blobs)
    blob_sizes = dict(zip(tracked, answer.decode().splitlines(), strict=True))

    output = os.fsdecode(git.run("ls-files", "-z", "--debug", "--", UNCONVERTED))
    found, prefix, at = {}, os.path.join(git.root, ""), 0
    # Git does not promise this format. Were it to change, the files would be read instead.
    while entry := STATUS.match(output, at):
        at = entry.end()
        name, changed, changed_ns, modified, modified_ns, inode, size = entry.groups()
        path = prefix + name
        changed_at = int(changed) * SECOND_NS + int(changed_ns)
        modified_at = int(modified) * SECOND_NS + int(modified_ns)
        # A conversion of line endings always shows in the size.
        if blob_sizes.get(path) == size and changed_at < written and int(size) <= MAX_FILE_BYTES:
            found[path] = stamp(int(inode), int(size), modified_at, changed_at)
    return found


def read_blobs(git: Git, blobs: list[str]) -> Iterator[tuple[str, bytes]]:
    """Each that the repository has, with its bytes."""
    for start in range(0, len(blobs), BLOBS_AT_ONCE):
        batch = blobs[start : start + BLOBS_AT_ONCE]
        feed = "".join(f"{blob}\n" for blob in batch).encode()
        output = io.BytesIO(git.run("cat-file", "--batch", feed=feed))
        for blob in batch:
            size = output.readline().split()[-1]
            if size.isdigit():
                data = output.read(int(size))
                output.readline()
                if blob_id(data, blob) == blob:
                    yield blob, data
