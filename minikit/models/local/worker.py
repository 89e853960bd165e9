"""A program that holds one model in llama.cpp and answers requests.

Usage: worker.py FILE WINDOW [LLAMA_SERVER]

Each line in is {"id", "body"}, with a body in the chat format, or {}. Any line abandons the reply
in hand. Each line out is [id, chunk], with a chunk in the chat format, or null after the last.
It ends when its input does, which is so however the agent ends.
"""

import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Requests = queue.Queue[Json]


def _started(
    requests: Requests, path: str, window: str, program: str = ""
) -> Callable[[Json], Iterator[Json]]:
    """Loads the model, and gives the function that replies."""
    sys.path.append(str(Path(__file__).parents[3]))  # a checkout is not installed
    if program:
        from minikit.models.local.llama_server import LlamaServer

        server = LlamaServer(program, path, int(window))
        threading.Thread(target=_listen, args=[requests, server.kill], daemon=True).start()
        return server.reply
    threading.Thread(target=_listen, args=[requests, lambda: os._exit(0)], daemon=True).start()
    from minikit.models.local.embedded import Embedded

    return Embedded(path, int(window)).reply


def _listen(requests: Requests, end: Callable[[], None]) -> None:
    try:
        with open(
            0, "rb", closefd=False
        ) as lines:  # not sys.stdin, whose lock Python takes at exit
            for line in lines:
                requests.put(json.loads(line))
    finally:
        end()  # the agent has gone, perhaps killed, and nobody else will end this process


def _defused(message: Json) -> Json:
    """Text such as <|im_end|> in a file would become a control token, and could forge a turn."""
    content = message["content"]
    return (
        message | {"content": content.replace("<|", "<\u200b|")}
        if isinstance(content, str)
        else message
    )


def main() -> None:
    # By default threads spin while they wait, which is several times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Whatever a library prints must not get among the replies.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = Requests()
    reply = _started(requests, *sys.argv[1:])
    while True:
        request = requests.get()
        if not request:
            continue
        messages = [_defused(message) for message in request["body"]["messages"]]
        for chunk in reply(request["body"] | {"messages": messages}):
            if not requests.empty():
                break
            print(json.dumps([request["id"], chunk]), file=output, flush=True)
        print(json.dumps([request["id"], None]), file=output, flush=True)


if __name__ == "__main__":
    main()
