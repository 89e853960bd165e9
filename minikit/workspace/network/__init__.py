"""The sandbox's only way out: a proxy to allowed hosts, and ports forwarded over loopback."""

from minikit.workspace.network.access import Network

__all__ = ["Network"]
