from checks import expect, read

for name in ("notes.txt", "backup.txt"):
    expect(read(name), "Deploy on Tuesday.\nAsk Ines about ticket 4417.", name)
