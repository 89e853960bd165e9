"""A chat template that puts each message on a line, after its role."""

from types import SimpleNamespace


class Jinja2ChatFormatter:
    def __init__(self, template, **tokens):
        pass

    def __call__(self, messages, **options):
        lines = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
        return SimpleNamespace(prompt=f"{lines}assistant: ")
