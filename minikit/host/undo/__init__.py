"""Records what each run does to files, so that a turn can be listed, shown and taken back."""
