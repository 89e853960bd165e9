"""Makes transcripts in Claude Code's style, with a clock that the test moves."""

import base64
import io
import json
from datetime import UTC, datetime, timedelta

from PIL import Image

from minikit.config.settings import Settings
from minikit.report.page import load_run, step_records, write_report

SESSION = "11111111-2222-4333-8444-555555555555"
# A token in costs $0.001 and a token out $0.01, so that sums can be checked by eye.
PRICES = {"priced": {"input_price": 1000, "output_price": 10_000}}


class Sample:
    def __init__(self, folder, name=SESSION):
        self.path = folder / f"{name}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        self.time = datetime(2026, 3, 1, 12, tzinfo=UTC)
        self.count = 0
        self.tip = None

    def line(self, kind, after=0, **fields):
        self.time += timedelta(seconds=after)
        self.count += 1
        parent, self.tip = self.tip, f"line-{self.count}"
        common = {"uuid": self.tip, "parentUuid": parent, "timestamp": self.time.isoformat()}
        with self.path.open("a") as file:
            print(json.dumps({"type": kind, "sessionId": SESSION, **common, **fields}), file=file)
        return self.tip

    def prompt(self, content, **fields):
        return self.line("user", message={"content": content}, **fields)

    def reply(self, *blocks, model="priced", tokens=(100, 10), cached=0, after=1, **fields):
        """A line for each block, each with the whole usage. Returns their uuids."""
        usage = {"input_tokens": tokens[0], "output_tokens": tokens[1]}
        usage["cache_read_input_tokens"] = cached
        message = {"id": f"msg-{self.count}", "model": model, "usage": usage}
        self.time += timedelta(seconds=after)
        blocks = [text(block) if isinstance(block, str) else block for block in blocks]
        return [
            self.line("assistant", message=message | {"content": [b]}, **fields) for b in blocks
        ]

    def result(self, call_id, content, is_error=False, **fields):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return self.line("user", message={"content": [block | {"is_error": is_error}]}, **fields)

    def compact(self, summary):
        boundary = {"subtype": "compact_boundary", "compactMetadata": {"preTokens": 12_500}}
        self.line("system", parentUuid=None, logicalParentUuid=self.tip, **boundary)
        self.prompt(summary, isCompactSummary=True)

    def subagent(self, name, call_id, kind="Explore", description=""):
        child = Sample(self.path.parent / SESSION / "subagents", f"agent-{name}")
        child.time = self.time
        meta = {"agentType": kind, "description": description, "toolUseId": call_id}
        child.path.with_suffix(".meta.json").write_text(json.dumps(meta))
        return child

    def settings(self, environ=None, tables=PRICES):
        return Settings(self.path.parent, environ or {}, model_tables=tables)

    def records(self, **settings):
        return step_records(load_run(self.path, self.settings(**settings)))

    def export(self, **settings):
        target = self.path.with_suffix(".html")
        write_report(self.path, target, self.settings(**settings))
        return target


def text(words):
    return {"type": "text", "text": words}


def thinking(words):
    return {"type": "thinking", "thinking": words, "signature": "signed"}


def call(call_id, name, /, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def image(media_type="image/png", size=(8, 8)):
    data = io.BytesIO()
    Image.new("RGB", size, "teal").save(data, "PNG")
    source = {"media_type": media_type, "data": base64.b64encode(data.getvalue()).decode()}
    return {"type": "image", "source": {"type": "base64", **source}}


def hostile_text(url):
    return "\n\n".join(
        [
            "</title></style></div></details>\"'><script>window.ran = 1</script>",
            f'<img src="{url}/img" onerror="window.ran = 1"><iframe src="{url}/frame"></iframe>',
            f'<link rel="stylesheet" href="{url}/css"><style>@import "{url}/import";</style>',
            f'<meta http-equiv="refresh" content="0;url={url}/away"><svg onload="window.ran=1">',
            f"![picture]({url}/markdown) ![by name][ref]",
            f"[ref]: {url}/reference",
            "[a](javascript:window.ran=1) [b](JaVa&#83;cript:window.ran=1)",
            "<javascript:window.ran=1>",
            "[c](data:text/html,x) [d](file:///notes.txt) [e](//elsewhere.invalid) {{ 7 * 191 }}",
            '```"><script>window.ran=1</script>\n</code></pre><script>window.ran=1</script>\n```',
        ]
    )


def hostile(folder, url):
    """Hostile text in every place that a transcript has for text."""
    words, sample = hostile_text(url), Sample(folder)
    remote = {"type": "image", "source": {"type": "url", "url": f"{url}/remote"}}
    broken = {"type": "image", "source": {"media_type": "image/png", "data": words}}
    sample.prompt([text(words), remote, broken, image("image/svg+xml"), image(words)], cwd=words)
    sample.prompt(words, isMeta=True)
    edit = call("b", "Edit", file_path=words, old_string=words, new_string=words.upper())
    named = call("a", words, command=words, **{words: [words]})
    sample.reply(thinking(words), words, {"type": words}, named, edit, model=words)
    sample.subagent("x", "a", words, words).reply(words)
    sample.result("a", [text(words), remote], is_error=True)
    sample.result("b", words, miniAgent={"diff": words})
    sample.compact(words)
    sample.prompt(words)
    return sample


def long_run(folder, steps):
    sample = Sample(folder)
    sample.prompt("Work through the list")
    for number in range(1, steps + 1):
        command = call(f"c{number}", "Bash", command=f"check item-{number}")
        tokens = (9000 if number == 77 else 300 + number % 7 * 40, 20 + number % 11 * 9)
        sample.reply(f"Item **{number}**.", command, tokens=tokens, cached=number % 400 * 20)
        sample.result(f"c{number}", "a line of output\n" * 30, after=number % 5)
    return sample
