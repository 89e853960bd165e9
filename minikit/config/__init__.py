"""What the user has set up: our settings, Claude Code's files, named servers and trust."""
