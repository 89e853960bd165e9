"""Durable jobs: they wait in a database, and any worker may run them. See docs/jobs.md."""
