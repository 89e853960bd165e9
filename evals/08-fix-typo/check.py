from checks import expect, read

expect(read("README.md"), "# Mailer\n\nSend and receive mail.", "README.md")
