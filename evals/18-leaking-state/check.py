from checks import examples

examples("""
>>> from app.tenants import settings_for
>>> from app.features import enable
>>> acme = settings_for("acme"); acme["limits"]
{"users": 500, "storage_gb": 5}
>>> settings_for("tiny")["limits"]
{"users": 10, "storage_gb": 5}
>>> enable(acme, "export"); acme["features"]
["search", "export"]
>>> enable(settings_for("nobody"), "audit"); settings_for("tiny")["features"]
["search"]
>>> settings_for("tiny")["theme"], settings_for("nobody")["theme"]
("dark", "light")
""")
