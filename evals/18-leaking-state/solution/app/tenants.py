from app.defaults import DEFAULTS
from app.merge import merged

OVERRIDES = {
    "acme": {"limits": {"users": 500}},
    "tiny": {"theme": "dark"},
}


def settings_for(tenant):
    return merged(DEFAULTS, OVERRIDES.get(tenant, {}))
