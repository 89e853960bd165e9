"""Below the built-in server: its tools and reminders."""
