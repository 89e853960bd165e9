"""A transcript as one HTML page, or as a list of steps."""
