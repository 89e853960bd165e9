"""Below the agent: settings, transcripts, servers, hooks, the gate and the shell."""
