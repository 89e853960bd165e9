from app.defaults import DEFAULTS
from app.merge import merged

OVERRIDES = {
    "acme": {"limits": {"users": 500}},
    "tiny": {"theme": "dark"},
}


def settings_for(tenant):
    if tenant not in OVERRIDES:
        return DEFAULTS
    return merged(DEFAULTS, OVERRIDES[tenant])
