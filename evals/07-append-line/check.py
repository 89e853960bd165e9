from checks import expect, read

lines = [line for line in read("shopping.txt").splitlines() if line]
expect(lines, ["bread", "lentils", "milk"], "shopping.txt")
