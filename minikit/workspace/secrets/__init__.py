"""Finds the secrets that a conversation could meet, and keeps them out of it."""
