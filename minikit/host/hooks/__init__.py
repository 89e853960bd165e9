"""Tells servers and command hooks of events, and combines what they answer."""
