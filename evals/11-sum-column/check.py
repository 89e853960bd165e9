from checks import expect, read

expect(read("answer.txt"), "706", "answer.txt")
