"""The project's files: what a command may change in them, and how that is taken back."""
