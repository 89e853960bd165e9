"""Below the agent: a session's transcript, context, servers, hooks, gate, shell and undo."""
