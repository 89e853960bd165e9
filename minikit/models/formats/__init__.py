"""The wire formats: each builds the body of a request and reads the events of a reply."""
