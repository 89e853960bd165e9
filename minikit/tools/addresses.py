"""Keeps a download that nobody approved away from this machine and its private networks."""

import asyncio
import socket
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from minikit.tools.workspace import ToolError


async def public_addresses(host: str, exempt: str | None) -> list[str]:
    """Where to connect. A second look-up could give another answer, so use these."""
    if host == exempt:
        return [host]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ToolError(f"Could not look up {host}: {error}") from error
    addresses = list(dict.fromkeys(str(address[0]) for *_, address in found))
    if not all(map(is_public, addresses)):
        raise ToolError(f"{host} is not a public address.")
    return addresses


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in IPv6Network("64:ff9b::/96"):  # a gateway to IPv4
            return is_public(str(IPv4Address(address.packed[-4:])))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)
