"""200 conversations streaming at once through one service. Usage: service.py SCRATCH"""

import asyncio
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

COUNT = 200
TOKENS = 50  # in each reply
TOKENS_A_SECOND = 10
TOKEN = "dummy-token-0123456789"


def sse(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


async def play_model(connection):
    """Speaks Anthropic's API. Each token holds its number and the time at which it was sent."""
    everyone = asyncio.Barrier(COUNT)

    async def reply(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"POST /v1/messages"):
            writer.write(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n")
            return writer.close()
        body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
        if b"one of many" in body:  # all start together, spread over the time of one token
            await asyncio.sleep(await everyone.wait() / COUNT / TOKENS_A_SECOND)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n")
        writer.write(b"Connection: close\r\n\r\n")
        writer.write(sse("message_start", message={"model": "claude-sonnet-5-5", "usage": {}}))
        writer.write(
            sse("content_block_start", index=0, content_block={"type": "text", "text": ""})
        )
        for number in range(TOKENS):
            delta = {"type": "text_delta", "text": f"{number}@{time.monotonic()} "}
            writer.write(sse("content_block_delta", index=0, delta=delta))
            await asyncio.sleep(1 / TOKENS_A_SECOND)
        writer.write(sse("content_block_stop", index=0))
        writer.write(sse("message_delta", delta={"stop_reason": "end_turn"}, usage={}))
        writer.write(sse("message_stop"))
        return writer.close()

    server = await asyncio.start_server(reply, "127.0.0.1", 0, backlog=COUNT)
    connection.send(server.sockets[0].getsockname()[1])
    await server.serve_forever()


def run_model(connection):
    asyncio.run(play_model(connection))


async def request(port, method, path, body=""):
    """By a bare socket and HTTP/1.0, so that the readers take little of the machine."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}"
    start = f"{method} /api/conversations{path} HTTP/1.0\r\nContent-Type: application/json"
    writer.write(f"{start}\r\n{headers}\r\n\r\n{body}".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    if head[9:10] != b"2":
        raise SystemExit(f"{method} {path}: {await reader.read()}")
    return reader, writer


async def post(port, path, **body):
    reader, writer = await request(port, "POST", path, json.dumps(body))
    answer = json.loads(await reader.read())
    writer.close()
    return answer


async def converse(port, prompt):
    """The delay of each token, in seconds. It fails if any event is lost, doubled or misplaced."""
    id = (await post(port, ""))["id"]
    reader, writer = await request(port, "GET", f"/{id}/events")
    await post(port, f"/{id}/messages", text=prompt)
    ids, numbers, delays = [], [], []
    async for line in reader:
        if line.startswith(b"id: "):
            ids.append(int(line[4:]))
        elif line.startswith(b"data: "):
            event = json.loads(line[6:])
            if event["type"] == "Finished":
                break
            for token in event["text"].split() if event["type"] == "TextDelta" else ():
                number, sent = token.split("@")
                numbers.append(int(number))
                delays.append(time.monotonic() - float(sent))
    writer.close()
    if numbers != list(range(TOKENS)) or ids != list(range(1, len(ids) + 1)):
        raise SystemExit(f"{id} lost events. The last was {event}.")
    return delays


def memory_mb(pid, kind):
    return int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def descendants(pid):
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


def shared_mb(pid):
    """With each shared page divided among the processes that have it."""
    found = re.search(r"Pss:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    return int(found[1]) / 1024


def row(count, delays, *rest):
    cuts = statistics.quantiles(delays, n=100)
    figures = (f"{1000 * cuts[at]:.1f} ms" for at in (49, 98))
    print("|", " | ".join([str(count), f"0 of {len(delays):,}", *figures, *rest]), "|", flush=True)


async def measure(port, pid):
    print(
        "| Conversations | Tokens lost | Median delay | 99th percentile | Memory each | Children |"
    )
    print("|---|---|---|---|---|---|")
    row(1, await converse(port, "alone"), "", "")  # this also keeps imports out of the figure
    before = memory_mb(pid, "VmRSS")
    delays = await asyncio.gather(*(converse(port, "one of many") for _ in range(COUNT)))
    each = (memory_mb(pid, "VmHWM") - before) / COUNT
    children = descendants(pid)
    theirs = f"{len(children)}, with {sum(map(shared_mb, children)):.0f} MB"
    row(COUNT, [delay for some in delays for delay in some], f"{each:.2f} MB", theirs)
    print(f"\nThe load average is {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.")
    if each >= 3:
        raise SystemExit("A conversation should take under 3 MB.")


def main(scratch):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=run_model, args=[theirs], daemon=True).start()
    project = scratch / "project"
    project.mkdir(parents=True)
    environ = {
        "HOME": str(scratch),
        "PATH": os.environ["PATH"],
        "MINI_AGENT_TOKEN": TOKEN,
        "ANTHROPIC_API_KEY": "sk-dummy-key-0123456789",
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{ours.recv()}",
    }
    command = [sys.executable, "-m", "minikit.fronts.web.command", "--port", "0", *sys.argv[2:]]
    with subprocess.Popen(command, cwd=project, env=environ, stdout=subprocess.PIPE) as service:
        try:
            port = int(re.search(rb":(\d+)/", service.stdout.readline())[1])
            asyncio.run(measure(port, service.pid))
        finally:
            service.terminate()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
