"""The host's side of MCP: every server, in this process or another, behind one set of tools."""
