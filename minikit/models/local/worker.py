"""A program that holds one model in llama.cpp and answers requests. Usage: worker.py FILE WINDOW

Each line in is {"id", "body"}, with a body in the chat format, or {}. Any line abandons the reply
in hand. Each line out is [id, chunk], with a chunk in the chat format, or null after the last.
"""

import json
import os
import queue
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

LEAST_REPLY_TOKENS = 128
# A prompt is read in slices of this many tokens, between which it can be abandoned.
SLICE_ON_CPU = 32
SLICE_ON_GPU = 512


class Worker:
    def __init__(self, path: str, window: int) -> None:
        import llama_cpp

        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._slice = SLICE_ON_GPU if llama_cpp.llama_supports_gpu_offload() else SLICE_ON_CPU
        self._window = window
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

        for piece in self._llama.create_completion(
            prompt,
            grammar=_grammar(body),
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
        text = formatter(messages=list(map(_defused, messages)), enable_thinking=False).prompt
        return list(llama.tokenize(text.encode(), add_bos=False, special=True))


def _defused(message: Json) -> Json:
    """Text such as <|im_end|> in a file would become a control token, and could forge a turn."""
    content = message["content"]
    return (
        message | {"content": content.replace("<|", "<\u200b|")}
        if isinstance(content, str)
        else message
    )


def _grammar(body: Json) -> Any:
    from llama_cpp import LlamaGrammar

    if "response_format" not in body:
        return None
    schema = body["response_format"]["json_schema"]["schema"]
    return LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)


def _listen(requests: "queue.Queue[Json]") -> None:
    with open(0, "rb", closefd=False) as lines:  # not sys.stdin, whose lock Python takes at exit
        for line in lines:
            requests.put(json.loads(line))
    os._exit(0)  # the agent has gone, perhaps killed, and nobody else will end this process


def main() -> None:
    # By default threads spin while they wait, which is several times slower on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Whatever a library prints must not get among the replies.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests: queue.Queue[Json] = queue.Queue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()
    worker = Worker(sys.argv[1], int(sys.argv[2]))
    while True:
        request = requests.get()
        if not request:
            continue
        for chunk in worker.reply(request["body"]):
            if not requests.empty():
                break
            print(json.dumps([request["id"], chunk]), file=output, flush=True)
        print(json.dumps([request["id"], None]), file=output, flush=True)


if __name__ == "__main__":
    main()
