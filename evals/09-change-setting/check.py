from checks import examples

examples("""
>>> import config
>>> config.HOST, config.PORT, config.DEBUG
("db.internal", 9000, False)
""")
