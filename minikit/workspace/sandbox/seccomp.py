"""Builds the filters of system calls, for what neither mounts nor Landlock can do."""

import errno
import struct
from functools import cache

from minikit.common.kernel import IS_ARM
from minikit.workspace.sandbox.backends import UNIX_SOCKET_ABI, Backend
from minikit.workspace.sandbox.calls import BIND, CONNECT, FORMS, KILL, WRITING

NATIVE = 0xC00000B7 if IS_ARM else 0xC000003E
SOCKET, SOCKETPAIR, IOCTL = (198, 199, 29) if IS_ARM else (41, 53, 16)
SENDTO, SENDMSG, SENDMMSG = (206, 211, 269) if IS_ARM else (44, 46, 307)
PTRACE, PROCESS_VM_WRITEV = (117, 271) if IS_ARM else (101, 311)
ADD_KEY, REQUEST_KEY, KEYCTL = (217, 218, 219) if IS_ARM else (248, 249, 250)
PIDFD_SEND_SIGNAL, IO_URING_SETUP = 424, 425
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
def refusing_filter(backend: Backend, has_listener: bool) -> bytes:
    """It refuses what neither the back end nor the listener can confine.

    A listener can judge the sockets that reach others only by `connect`.
    """
    inet, unix = backend.has_namespaces, backend.abi >= UNIX_SOCKET_ABI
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
        SOCKET: _switch(FIRST_ARGUMENT, families, deny),
        SOCKETPAIR: _switch(FIRST_ARGUMENT, {AF_UNIX: allow if unix else only_streams}, deny),
        SENDTO: sending(3),
        SENDMSG: sending(2),
        SENDMMSG: sending(3),
        PIDFD_SEND_SIGNAL: allow if backend.confines_signals else absent,  # `kill` remains
        IOCTL: _switch(SECOND_ARGUMENT, {TIOCSTI: deny, TIOCLINUX: deny}, allow),  # fake typing
        # Without Landlock, one command could take over another that has more rights.
        PTRACE: allow if backend.abi else deny,
        PROCESS_VM_WRITEV: allow if backend.abi else deny,
        ADD_KEY: absent,
        REQUEST_KEY: absent,
        KEYCTL: absent,
        IO_URING_SETUP: absent,  # it can make sockets unseen by this filter
    }
    others = _step(IF_AT_LEAST, FIRST_X32_NUMBER, skip_if_not=1) + absent + allow
    native = _switch(NUMBER, rules, others)
    foreign = _step(RETURN, KILL_PROCESS)
    return b"".join(_switch(ARCHITECTURE, {NATIVE: native}, foreign))


@cache
def listening_filter(backend: Backend, hides_files: bool) -> bytes:
    """It stops each call that changes a file, and the others that the back end cannot judge.

    The first filter has checked the architecture.
    """
    allow, notify = _step(RETURN, ALLOW), _step(RETURN, NOTIFY)
    rules = {
        CONNECT: allow if backend.has_namespaces and backend.abi >= UNIX_SOCKET_ABI else notify,
        BIND: allow if backend.has_namespaces else notify,
        KILL: allow if backend.confines_signals else _switch(SECOND_ARGUMENT, {0: allow}, notify),
    }
    for number, (name, _, at, _) in FORMS.items():
        rules[number] = notify
        if at and name in ("open", "openat") and not hides_files:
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
