"""The front for editors, which speaks the Agent Client Protocol on stdin and stdout."""
