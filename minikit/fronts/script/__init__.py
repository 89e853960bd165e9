"""The front for scripts: `-p`, and its JSON output."""
