"""The terminal front: flags, line input and output."""
