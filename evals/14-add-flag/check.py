from checks import expect, run

run("echo 'b a c a b a' > probe.txt")
expect(run("python3 top.py --limit 2 probe.txt"), "a 3\nb 2", "With --limit 2")
expect(run("python3 top.py probe.txt --limit 0"), "", "With --limit 0")
expect(run("python3 top.py probe.txt"), "a 3\nb 2\nc 1", "With no limit")
