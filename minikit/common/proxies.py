"""Picks the user's proxy for a URL."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from minikit.common.addresses import is_loopback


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
