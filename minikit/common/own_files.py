"""The set-up files that this process has written, so that they are not taken for a command's."""

texts: dict[str, str] = {}  # by path
