"""Confines a command, and hears from the kernel what it will change. See docs/sandbox.md."""
