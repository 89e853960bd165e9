from checks import examples

examples("""
>>> import json
>>> json.load(open("user.json"))
{"name": "Ada", "age": 36}
""")
