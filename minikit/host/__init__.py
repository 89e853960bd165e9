"""One agent and its conversation: the transcript, the context, hooks and limits."""
