DEFAULTS = {
    "theme": "light",
    "features": ["search"],
    "limits": {"users": 10, "storage_gb": 5},
}
