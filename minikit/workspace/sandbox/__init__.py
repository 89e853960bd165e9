"""Hears from the kernel of each change that a sandboxed command is about to make."""
