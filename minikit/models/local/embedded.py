"""Answers the worker's requests with llama-cpp-python, which the `local` extra compiles."""

import json
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

Json = dict[str, Any]

LEAST_REPLY_TOKENS = 128
# A prompt is read in slices of this many tokens, between which it can be abandoned.
SLICE_ON_CPU = 32
SLICE_ON_GPU = 512


class Embedded:
    def __init__(self, path: str, window: int) -> None:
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


def _grammar(body: Json) -> Any:
    if "response_format" not in body:
        return None
    schema = body["response_format"]["json_schema"]["schema"]
    return llama_cpp.LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
