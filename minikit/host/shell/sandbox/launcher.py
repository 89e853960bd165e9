"""A program that confines itself as a plan says, then becomes the command.

It runs under `python -I -S` with no environment, so it imports only the standard library. Its
stdin is a socket: the plan comes in, and one byte goes back once every step has succeeded.
"""

import ctypes
import marshal
import os
import signal
import struct
import sys

CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER, CLONE_NEWNET = 1 << 17, 1 << 27, 1 << 28, 1 << 30
MS_RDONLY, MS_NOSUID, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 2, 32, 1 << 12, 1 << 14, 1 << 18
AT_FDCWD, AT_RECURSIVE, OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH = -100, 0x8000, 1, 4
AF_INET, SOCK_DGRAM, SIOCSIFFLAGS, IFF_UP = 2, 2, 0x8914, 1
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
CAPABILITY_VERSION_3, CAP_DAC_OVERRIDE = 0x20080522, 1 << 1

# libc may have no wrapper for these. Their numbers are the same on x86_64 and aarch64.
SYSCALLS = {
    "open_tree": 428,
    "move_mount": 429,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}

# Landlock's rights. Reading is left alone, unless a folder must be masked without mounts.
WRITE_FILE, READ_FILE = 1 << 1, 1 << 2
REMOVE_AND_MAKE = 0x1FF << 4
MAKE_DEVICE = 1 << 6 | 1 << 11
REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
RIGHTS_BY_ABI = {
    1: WRITE_FILE | REMOVE_AND_MAKE,
    2: REFER,
    3: TRUNCATE,
    5: IOCTL_DEV,
    9: RESOLVE_UNIX,
}
SCOPES_ABI, ABSTRACT_SOCKETS_AND_SIGNALS = 6, 0b11
RULE_PATH_BENEATH = 1

DEVICES = [b"/dev/null", b"/dev/zero", b"/dev/full", b"/dev/random", b"/dev/urandom", b"/dev/tty"]
TERMINALS = [b"/dev/ptmx", b"/dev/pts"]
SHARED_MEMORY = b"/dev/shm"


def call(name: str, *arguments: object) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    if name in SYSCALLS:
        function, arguments = libc.syscall, (SYSCALLS[name], *arguments)
    else:
        function = libc[name]
    result: int = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def enter_namespaces() -> None:
    user, group = os.geteuid(), os.getegid()
    call("unshare", CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | (CLONE_NEWUSER if user else 0))
    if user:
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "wb") as file:
                file.write(text.encode())
    call("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)  # or the host would see our mounts
    any_socket = call("socket", AF_INET, SOCK_DGRAM, 0)
    call("ioctl", any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.close(any_socket)


def arrange_mounts(writable: list[bytes], protected: list[bytes], masked: list[bytes]) -> None:
    """Unlike Landlock, a read-only mount stops chmod, and can lie inside a writable folder."""
    flags = OPEN_TREE_CLONE | AT_RECURSIVE | os.O_CLOEXEC
    copies = {folder: call("open_tree", AT_FDCWD, folder, flags) for folder in writable}
    if b"/" not in writable:
        make_read_only(b"/")
    for folder in (*masked, SHARED_MEMORY):
        call("mount", b"tmpfs", folder, b"tmpfs", MS_NOSUID, None)
    call("mount", b"devpts", b"/dev/pts", b"devpts", MS_NOSUID, b"newinstance,ptmxmode=0666")
    for folder, copy in copies.items():
        os.makedirs(folder, exist_ok=True)  # a new tmpfs may have hidden it
        call("move_mount", copy, b"", AT_FDCWD, folder, MOVE_MOUNT_F_EMPTY_PATH)
    for path in protected:
        call("mount", path, path, None, MS_BIND | MS_REC, None)
        make_read_only(path)


def make_read_only(mount: bytes) -> None:
    change = struct.pack("4Q", MS_RDONLY, 0, 0, 0)
    call("mount_setattr", AT_FDCWD, mount, AT_RECURSIVE, change, len(change))


def protect_devices() -> None:
    """bubblewrap lends the host's own nodes. Root owns them, and so could chmod them."""
    for device in DEVICES:
        call("mount", None, device, None, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID, None)


def drop_privileges() -> None:
    """Root keeps one power, to pass file permissions: the project may be another user's."""
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # so that exec gives nothing back
    header = struct.pack("Ii", CAPABILITY_VERSION_3, 0)
    held = ctypes.create_string_buffer(24)
    call("capget", header, held)
    kept = struct.unpack_from("I", held)[0] & CAP_DAC_OVERRIDE
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def all_but(masked: list[bytes], folder: bytes = b"/") -> list[bytes]:
    """Landlock can only allow, so a folder is masked by allowing all that lies beside it."""
    paths = []
    for entry in os.scandir(folder):
        if entry.is_symlink() or entry.path in masked:
            continue
        leads_to_one = any(path.startswith(entry.path + b"/") for path in masked)
        paths += all_but(masked, entry.path) if leads_to_one else [entry.path]
    return paths


def apply_landlock(abi: int, writable: list[bytes], masked: list[bytes]) -> None:
    handled = sum(rights for since, rights in RIGHTS_BY_ABI.items() if abi >= since)
    handled |= READ_FILE if masked else 0
    scopes = ABSTRACT_SOCKETS_AND_SIGNALS if abi >= SCOPES_ABI else 0
    attributes = struct.pack("3Q", handled, 0, scopes)
    ruleset = call("landlock_create_ruleset", attributes, len(attributes), 0)

    def allow(path: bytes, rights: int) -> None:
        target = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights & handled, target)
        call("landlock_add_rule", ruleset, RULE_PATH_BENEATH, rule, 0)
        os.close(target)

    for path in all_but(masked) if masked else []:
        try:
            allow(path, READ_FILE)
        except OSError:  # it has just gone, or is out of our reach anyway
            continue
    in_folders = ~(MAKE_DEVICE | IOCTL_DEV)
    for folder in writable:
        allow(folder, in_folders)
    for device in filter(os.path.exists, DEVICES + TERMINALS):
        allow(device, WRITE_FILE | TRUNCATE | IOCTL_DEV)
    if os.path.exists(SHARED_MEMORY):
        allow(SHARED_MEMORY, in_folders & ~(RESOLVE_UNIX | READ_FILE))
    call("landlock_restrict_self", ruleset, 0)


def apply_seccomp(program: bytes) -> None:
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0)


def main() -> None:
    plan = marshal.loads(sys.stdin.buffer.read())
    if plan["own_namespaces"]:
        enter_namespaces()
        arrange_mounts(plan["writable"], plan["protected"], plan["masked"])
    if plan["protect_devices"]:
        protect_devices()
    os.chdir(plan["cwd"])  # only now, so as to land on the new mount
    drop_privileges()
    if plan["abi"]:
        apply_landlock(plan["abi"], plan["writable"], [] if plan["has_mounts"] else plan["masked"])
    apply_seccomp(plan["seccomp"])

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.write(0, b"!")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.execvpe(plan["argv"][0], plan["argv"], plan["environ"])


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"sandbox: {error}")
