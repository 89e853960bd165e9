"""The tools that find files and search them: Glob, Grep and LS."""
