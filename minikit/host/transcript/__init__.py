"""Conversations on disk, in Claude Code's format: writing, reading back and listing them."""
