class Cache:
    """Holds up to `size` entries. To read or write one is to use it."""

    def __init__(self, size):
        self.size = size
        self.entries = {}

    def get(self, key, default=None):
        if key in self.entries:
            self.entries[key] = self.entries.pop(key)
        return self.entries.get(key, default)

    def put(self, key, value):
        """If a new key does not fit, the entry that was used longest ago goes."""
        self.entries.pop(key, None)
        if len(self.entries) >= self.size:
            del self.entries[next(iter(self.entries))]
        self.entries[key] = value

    def fetch(self, key, compute):
        """The stored value, whatever it is. Only a missing one is computed, and then stored."""
        if key not in self.entries:
            self.put(key, compute())
        return self.get(key)
