"""Tells the internet from this machine and its private networks, and picks the proxy for a URL."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import urlsplit

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in LOOPBACK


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


async def public_addresses(host: str) -> list[str]:
    """Raises ValueError unless all are public. Connect to these: a second look-up could differ."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(address[0]) for *_, address in found))
    if not all(map(is_public, addresses)):
        raise ValueError("it is not a public address")
    return addresses


def proxy_for(url: str, environ: Mapping[str, str]) -> str | None:
    """By the agent's own variables, where httpx2 would go by those of the process."""

    def setting(kind: str) -> str:
        name = f"{kind}_proxy"
        return environ.get(name, "").strip() or environ.get(name.upper(), "").strip()

    proxy = setting(urlsplit(url).scheme) or setting("all")
    # A proxy cannot reach this machine's own servers.
    if not proxy or is_loopback(url):
        return None
    if any(_is_exempt(url, entry.strip().lower()) for entry in setting("no").split(",")):
        return None
    if proxy.lower().startswith("socks://"):  # as desktops set it; httpx2 knows only socks5
        return f"socks5://{proxy.partition('://')[2]}"
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_exempt(url: str, entry: str) -> bool:
    """An entry of NO_PROXY is `*`, a network, or a domain with or without a port."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    domain = "." + entry.removeprefix(f"{parts.scheme}://").lstrip("*.")
    return entry == "*" or any(
        name.endswith(domain) for name in (f".{host}", f".{host}:{parts.port}")
    )
