"""The front for people: the `> ` prompt."""
