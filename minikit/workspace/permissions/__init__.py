"""Permissions: what a call would do, the rules about it, and the gate that decides."""
