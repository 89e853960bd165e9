"""The service: the agent behind an HTTP API, and its page."""
