"""Keeps what a turn changes, and takes it back."""
