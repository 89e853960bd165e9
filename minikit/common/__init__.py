"""Helpers that any part may use: text, secrets, figures, paths, files, images, diffs and git."""
