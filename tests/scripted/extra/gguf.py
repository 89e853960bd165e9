"""Stands in for gguf by being there. It converts nothing: tests/local runs the real one."""

raise ImportError("this gguf cannot convert")
