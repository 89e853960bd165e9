"""Confines a command with the operating system's own means. See docs/sandbox.md."""
