"""The sandbox's only way out: a proxy to allowed hosts, and ports forwarded over loopback."""
