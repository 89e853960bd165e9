"""A program that holds one model in llama.cpp and answers requests.

Usage: worker.py FILE WINDOW LLAMA_SERVER, where the last is empty for the compiled engine.

Each line in is {"id", "body"}, with a body in the chat format, or {}. Any line abandons the reply
in hand. Each line out is [id, chunk], with a chunk in the chat format, or null after the last.
It ends when its input does, which is so however the agent ends.
"""

import atexit
import json
import os
import queue
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import httpx2

Json = dict[str, Any]

SOCKET = "llama.sock"  # relative, since a socket's path may have only about 100 bytes
DYING_SECONDS = 5
NO_KEEP_ALIVE = httpx2.Limits(max_keepalive_connections=0)  # the server drops idle connections
# These are variables, since a release that lacks one ignores it, and would refuse the flag.
SETTINGS = {
    "LLAMA_ARG_BATCH": "512",  # tokens of a prompt, between which it can be abandoned
    "LLAMA_ARG_CACHE_RAM": "0",  # by default, up to 8 GB go to the caches of earlier prompts
    "LLAMA_ARG_JINJA": "1",
    "LLAMA_ARG_LOG_PREFIX": "0",
    "LLAMA_ARG_N_PARALLEL": "1",
    "LLAMA_LOG_VERBOSITY": "1",  # errors only, so that its last words are the cause
}
REQUEST_FIELDS = {
    # A grammar leaves no place for thinking, so a model that has the choice is told not to.
    "chat_template_kwargs": {"enable_thinking": False},
    "return_progress": True,  # or a long prompt would pass for silence
}
LEAST_REPLY_TOKENS = 128
# A prompt is read in slices of this many tokens, between which it can be abandoned.
SLICE_ON_CPU = 32
SLICE_ON_GPU = 512


class LlamaServer:
    """llama.cpp's own server, as a child, on a Unix socket that only the user can reach.

    The two processes end together, so that the agent has only this one to watch.
    """

    def __init__(self, program: str, path: str, window: int) -> None:
        self._folder = tempfile.mkdtemp(prefix="mini-agent-llama-")
        os.chdir(self._folder)
        # The user's settings are for a server of their own. They could add a key, tools or a model.
        environ = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
        command = [program, "--model", path, "--ctx-size", str(window), "--host", SOCKET]
        environ |= SETTINGS
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environ)
        except OSError as error:
            os.rmdir(self._folder)
            sys.exit(f"Cannot run {program}: {error.strerror}")
        self._watcher = threading.Thread(target=self._end_with_server, daemon=True)
        self._watcher.start()
        atexit.register(self.kill)
        transport = httpx2.HTTPTransport(uds=SOCKET, verify=False, limits=NO_KEEP_ALIVE)
        self._client = httpx2.Client(transport=transport, base_url="http://localhost", timeout=None)

    def kill(self) -> None:
        """Ends the server, and so this process."""
        self._process.kill()
        self._watcher.join()

    def reply(self, body: Json) -> Iterator[Json]:
        """Dropping the iterator closes the connection, at which the server stops its work."""
        while not self._is_ready():
            time.sleep(0.05)
        body |= REQUEST_FIELDS
        try:
            with self._client.stream("POST", "/v1/chat/completions", json=body) as response:
                if response.status_code != 200:
                    yield json.loads(response.read())  # {"error": ...}, as a chunk would have it
                    return
                for event in httpx2.EventSource(response, max_event_size=None):
                    if event.data == "[DONE]":
                        return
                    yield (chunk := json.loads(event.data))
                    if "error" in chunk:
                        return
            raise httpx2.ReadError("the reply was cut off")
        except httpx2.HTTPError as error:
            self._watcher.join(DYING_SECONDS)  # if it crashed, its own words say more
            sys.exit(f"The connection to llama-server broke: {error}")

    def _is_ready(self) -> bool:
        with suppress(httpx2.HTTPError):
            return self._client.get("/health").status_code != httpx2.codes.SERVICE_UNAVAILABLE
        return False

    def _end_with_server(self) -> None:
        code = self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(128 - code if code < 0 else code)  # a signal, as a shell reports it


class Embedded:
    """llama-cpp-python, which the `local` extra compiles."""

    def __init__(self, path: str, window: int) -> None:
        import llama_cpp

        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._slice = SLICE_ON_GPU if llama_cpp.llama_supports_gpu_offload() else SLICE_ON_CPU
        self._window = window
        self._grammar_of = llama_cpp.LlamaGrammar.from_json_schema
        self._llama = llama_cpp.Llama(
            path,
            n_ctx=window,
            n_gpu_layers=-1,
            # Writing is bound by memory, so it gains nothing from a large machine's hyperthreads.
            n_threads=max(cores // 2, min(cores, 4)),
            n_threads_batch=cores,
            verbose=False,
        )

    def reply(self, body: Json) -> Iterator[Json]:
        prompt = self._tokens(body["messages"])
        room = self._window - len(prompt)
        if room < LEAST_REPLY_TOKENS:
            message = f"The prompt is too long: {len(prompt)} tokens in a window of {self._window}"
            yield {"error": {"code": 400, "message": message}}
            return

        held = self._llama.input_ids[: self._llama.n_tokens].tolist()
        cached = self._llama.longest_token_prefix(held, prompt[:-1])
        for end in range(cached + self._slice, len(prompt), self._slice):
            # `generate` keeps what it can of the cache, and reads the rest before its first token.
            next(self._llama.generate(prompt[:end], temp=0))
            yield {"choices": []}

        schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        for piece in self._llama.create_completion(
            prompt,
            grammar=self._grammar_of(json.dumps(schema), verbose=False) if schema else None,
            max_tokens=min(body.get("max_tokens", room), room),
            temperature=body.get("temperature", 0.2),
            seed=random.getrandbits(31),
            stream=True,
        ):
            [choice] = piece["choices"]
            delta = {"content": choice["text"]}
            yield {"choices": [{"delta": delta, "finish_reason": choice["finish_reason"]}]}
        usage = {
            "prompt_tokens": len(prompt),
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": self._llama.n_tokens - len(prompt) + 1,
        }
        yield {"usage": usage}

    def _tokens(self, messages: list[Json]) -> list[int]:
        from llama_cpp.llama_chat_format import Jinja2ChatFormatter

        llama = self._llama
        template = llama.metadata.get("tokenizer.chat_template")
        if not template:
            sys.exit("The file has no chat template, so it is not an instruction-tuned model")
        end, beginning = (
            llama.detokenize([token], special=True).decode() if token >= 0 else ""
            for token in (llama.token_eos(), llama.token_bos())
        )
        formatter = Jinja2ChatFormatter(template, eos_token=end, bos_token=beginning)
        # A grammar leaves no place for thinking, so a model that has the choice is told not to.
        text = formatter(messages=messages, enable_thinking=False).prompt
        return list(llama.tokenize(text.encode(), add_bos=False, special=True))


def _listen(requests: queue.Queue[Json], end: Callable[[], None]) -> None:
    try:
        # sys.stdin will not do, since Python takes its lock at exit.
        with open(0, "rb", closefd=False) as lines:
            for line in lines:
                requests.put(json.loads(line))
    finally:
        end()  # the agent has gone, perhaps killed, and nobody else will end this process


def main(path: str, window: str, program: str) -> None:
    # By default threads spin while they wait, which is several times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Whatever a library prints must not get among the replies.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = queue.Queue[Json]()
    server = LlamaServer(program, path, int(window)) if program else None
    end = server.kill if server else lambda: os._exit(0)
    threading.Thread(target=_listen, args=[requests, end], daemon=True).start()
    engine = server or Embedded(path, int(window))
    while True:
        if not (request := requests.get()):
            continue
        for message in request["body"]["messages"]:
            # Text such as <|im_end|> would become a control token, and a file could forge a turn.
            message["content"] = message["content"].replace("<|", "<\u200b|")
        for chunk in engine.reply(request["body"]):
            if not requests.empty():
                break
            print(json.dumps([request["id"], chunk]), file=output, flush=True)
        print(json.dumps([request["id"], None]), file=output, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
