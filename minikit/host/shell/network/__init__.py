"""The sandbox's only way out: a proxy to allowed hosts, and ports forwarded over loopback."""

from minikit.host.shell.network.network import Network

__all__ = ["Network"]
