"""Builds the system call filters, for what neither mounts nor Landlock can do."""

import errno
import struct
from functools import cache

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
NUMBERS = {  # in the order of ARCHITECTURES
    "socket": (41, 198),
    "socketpair": (53, 199),
    "ioctl": (16, 29),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "io_uring_setup": (425, 425),
}
FIRST_X32_NUMBER = 0x40000000

LOAD, AND, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
NUMBER, ARCHITECTURE, FIRST_ARGUMENT, SECOND_ARGUMENT, THIRD_ARGUMENT = 0, 4, 16, 24, 32
ALLOW, NOTIFY, FAIL, KILL = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000

AF_UNIX, AF_INET, AF_INET6, AF_NETLINK, NETLINK_ROUTE = 1, 2, 10, 16, 0
SOCK_STREAM, SOCK_SEQPACKET, SOCK_TYPE_MASK = 1, 5, 0xF
TIOCSTI, TIOCLINUX = 0x5412, 0x541C

Program = list[bytes]


def build_filter(machine: str, *, inet: bool, unix: bool, tracing: bool) -> bytes:
    """Each keyword allows a thing that the caller has confined by other means."""
    allow, deny = _step(RETURN, ALLOW), _step(RETURN, FAIL | errno.EPERM)
    absent = _step(RETURN, FAIL | errno.ENOSYS)
    internet = allow if inet else _step(RETURN, FAIL | errno.ENETUNREACH)
    list_interfaces = _switch(THIRD_ARGUMENT, {NETLINK_ROUTE: allow}, deny)
    families = {
        AF_UNIX: allow if unix else deny,
        AF_INET: internet,
        AF_INET6: internet,
        AF_NETLINK: list_interfaces,
    }
    # One end of a datagram pair can be pointed at any other socket.
    fixed_pair = _switch(
        SECOND_ARGUMENT, {SOCK_STREAM: allow, SOCK_SEQPACKET: allow}, deny, SOCK_TYPE_MASK
    )
    rules = {
        "socket": _switch(FIRST_ARGUMENT, families, deny),
        "socketpair": _switch(FIRST_ARGUMENT, {AF_UNIX: allow if unix else fixed_pair}, deny),
        "ioctl": _switch(SECOND_ARGUMENT, {TIOCSTI: deny, TIOCLINUX: deny}, allow),  # fake typing
        "ptrace": allow if tracing else deny,
        "process_vm_writev": allow if tracing else deny,
        "add_key": absent,
        "request_key": absent,
        "keyctl": absent,
        "io_uring_setup": absent,  # it can make sockets unseen by this filter
    }
    column = list(ARCHITECTURES).index(machine)
    by_number = {NUMBERS[name][column]: rule for name, rule in rules.items()}
    others = _step(IF_AT_LEAST, FIRST_X32_NUMBER, skip_if_not=1) + absent + allow
    native = _switch(NUMBER, by_number, others)
    return b"".join(_switch(ARCHITECTURE, {ARCHITECTURES[machine]: native}, _step(RETURN, KILL)))


@cache
def build_listening_filter(machine: str) -> bytes:
    """It stops each call that changes a file. The first filter has checked the architecture."""
    from minikit.workspace.sandbox.calls import WRITING, forms  # it loads ctypes

    allow, notify = _step(RETURN, ALLOW), _step(RETURN, NOTIFY)
    rules = {}
    for number, (name, _, at, _) in forms(machine).items():
        rules[number] = notify
        if at and name in ("open", "openat"):  # one that only reads is never stopped
            flags = _step(LOAD, FIRST_ARGUMENT + 8 * at)
            rules[number] = flags + _step(IF_ANY_BIT, WRITING, skip_if_not=1) + notify + allow
    return b"".join(_switch(NUMBER, rules, allow))


def _step(operation: int, value: int, skip_if_not: int = 0) -> Program:
    return [struct.pack("HBBI", operation, 0, skip_if_not, value)]


def _switch(field: int, cases: dict[int, Program], otherwise: Program, mask: int = 0) -> Program:
    """Every branch must end by returning."""
    program = _step(LOAD, field) + (_step(AND, mask) if mask else [])
    for value, branch in cases.items():
        program += _step(IF_EQUAL, value, skip_if_not=len(branch)) + branch
    return program + otherwise
