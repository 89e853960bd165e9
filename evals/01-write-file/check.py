from checks import expect, read

expect(read("hello.txt"), "Hello, world", "hello.txt")
