"""The tools and reminders that the built-in MCP server, core_tools.py, offers."""
