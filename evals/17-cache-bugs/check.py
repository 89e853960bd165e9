from checks import examples

examples("""
>>> from cache import Cache
>>> c = Cache(2); c.put("a", 1); c.put("b", 2); c.get("a")
1
>>> c.put("c", 3); [c.get(key) for key in "abc"]
[1, None, 3]
>>> c.put("c", 4); [c.get(key) for key in "ac"]
[1, 4]
>>> c.put("a", 5); c.put("d", 6); [c.get(key) for key in "acd"]
[5, None, 6]
>>> c.put("x", 0); c.put("y", None); [c.fetch(key, lambda: 9) for key in "yx"]
[None, 0]
>>> c.fetch("z", lambda: 9), c.get("x"), c.get("y", "gone")
(9, 0, "gone")
""")
