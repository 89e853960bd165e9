"""Below the adapter: the catalogue, wire formats, and repair of history for each provider."""
