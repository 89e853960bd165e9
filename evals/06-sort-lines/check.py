from checks import expect, read

expect(read("sorted.txt").splitlines(), ["apple", "fig", "mango", "pear"], "sorted.txt")
