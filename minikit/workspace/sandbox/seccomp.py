"""Builds the system call filters, for what neither mounts nor Landlock can do."""

import errno
import struct
from functools import cache

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
NUMBERS = {  # in the order of ARCHITECTURES
    "socket": (41, 198),
    "socketpair": (53, 199),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "ioctl": (16, 29),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "pidfd_send_signal": (424, 424),
    "io_uring_setup": (425, 425),
}
FIRST_X32_NUMBER = 0x40000000

LOAD, AND, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
NUMBER, ARCHITECTURE, FIRST_ARGUMENT, SECOND_ARGUMENT, THIRD_ARGUMENT = 0, 4, 16, 24, 32
ALLOW, NOTIFY, FAIL, KILL_PROCESS = 0x7FFF0000, 0x7FC00000, 0x00050000, 0x80000000

AF_UNIX, AF_INET, AF_INET6, AF_NETLINK, NETLINK_ROUTE = 1, 2, 10, 16, 0
SOCK_STREAM, SOCK_SEQPACKET, SOCK_TYPE_MASK = 1, 5, 0xF
IPPROTO_TCP, MSG_FASTOPEN = 6, 0x20000000
TIOCSTI, TIOCLINUX = 0x5412, 0x541C

Program = list[bytes]


@cache
def build_filter(
    machine: str, *, inet: bool, unix: bool, tracing: bool, signals: bool, has_listener: bool
) -> bytes:
    """Each keyword allows a thing that the caller has confined by other means.

    A listener can judge the sockets that reach others only by `connect`.
    """
    allow, deny = _step(RETURN, ALLOW), _step(RETURN, FAIL | errno.EPERM)
    absent = _step(RETURN, FAIL | errno.ENOSYS)
    no_network = _step(RETURN, FAIL | errno.ENETUNREACH)
    tcp = _switch(THIRD_ARGUMENT, {0: allow, IPPROTO_TCP: allow}, no_network)
    only_tcp = _switch(SECOND_ARGUMENT, {SOCK_STREAM: tcp}, no_network, SOCK_TYPE_MASK)
    internet = allow if inet else only_tcp if has_listener else no_network
    # A datagram socket can be pointed at any other, even if it is one of a pair.
    only_streams = _switch(
        SECOND_ARGUMENT, {SOCK_STREAM: allow, SOCK_SEQPACKET: allow}, deny, SOCK_TYPE_MASK
    )
    families = {
        AF_UNIX: allow if unix else only_streams if has_listener else deny,
        AF_INET: internet,
        AF_INET6: internet,
        AF_NETLINK: _switch(THIRD_ARGUMENT, {NETLINK_ROUTE: allow}, deny),  # to list interfaces
    }

    def sending(flags_at: int) -> Program:
        """Fast open connects without a call to `connect`."""
        return allow if inet else _if_any_bit(flags_at, MSG_FASTOPEN, deny, allow)

    rules = {
        "socket": _switch(FIRST_ARGUMENT, families, deny),
        "socketpair": _switch(FIRST_ARGUMENT, {AF_UNIX: allow if unix else only_streams}, deny),
        "sendto": sending(3),
        "sendmsg": sending(2),
        "sendmmsg": sending(3),
        "pidfd_send_signal": allow if signals else absent,  # programs then use `kill`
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
    foreign = _step(RETURN, KILL_PROCESS)
    return b"".join(_switch(ARCHITECTURE, {ARCHITECTURES[machine]: native}, foreign))


@cache
def build_listening_filter(
    machine: str, *, reads: bool, connects: bool, binds: bool, signals: bool
) -> bytes:
    """It stops each call that changes a file, and the others that the keywords name.

    The first filter has checked the architecture.
    """
    # Imported here, since it loads ctypes.
    from minikit.workspace.sandbox.calls import BIND, CONNECT, KILL, WRITING, forms

    allow, notify = _step(RETURN, ALLOW), _step(RETURN, NOTIFY)
    rules = {
        CONNECT: notify if connects else allow,
        BIND: notify if binds else allow,
        KILL: _switch(SECOND_ARGUMENT, {0: allow}, notify) if signals else allow,
    }
    for number, (name, _, at, _) in forms(machine).items():
        rules[number] = notify
        if at and name in ("open", "openat") and not reads:
            rules[number] = _if_any_bit(at, WRITING, notify, allow)
    return b"".join(_switch(NUMBER, rules, allow))


def _if_any_bit(argument: int, bits: int, then: Program, otherwise: Program) -> Program:
    loading = _step(LOAD, FIRST_ARGUMENT + 8 * argument)
    return loading + _step(IF_ANY_BIT, bits, skip_if_not=len(then)) + then + otherwise


def _step(operation: int, value: int, skip_if_not: int = 0) -> Program:
    return [struct.pack("HBBI", operation, 0, skip_if_not, value)]


def _switch(field: int, cases: dict[int, Program], otherwise: Program, mask: int = 0) -> Program:
    """Every branch must end by returning."""
    program = _step(LOAD, field) + (_step(AND, mask) if mask else [])
    for value, branch in cases.items():
        program += _step(IF_EQUAL, value, skip_if_not=len(branch)) + branch
    return program + otherwise
