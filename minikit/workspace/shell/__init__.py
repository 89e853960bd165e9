"""Runs commands, in the sandbox or outside it."""
