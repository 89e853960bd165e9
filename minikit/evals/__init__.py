"""`mini-agent-eval`: tasks in, scores out. See docs/evals.md."""
