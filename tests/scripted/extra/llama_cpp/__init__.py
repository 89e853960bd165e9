"""Stands in for llama-cpp-python where the extra is not installed. A token is a byte.

The "weights" end in a line of JSON: the replies to give. tests/local runs the real library.
"""

import itertools
import json
import operator
import os
import sys
import time
from array import array
from pathlib import Path


def llama_supports_gpu_offload():
    return False


class LlamaGrammar:
    @staticmethod
    def from_json_schema(schema, verbose):
        return json.loads(schema)


class Llama:
    def __init__(self, path, **options):
        print("loading, noisily")
        print("and more noise", file=sys.stderr)
        Path(f"{path}.pid").write_text(str(os.getpid()))
        self.replies = iter(json.loads(Path(path).read_bytes().rpartition(b"\n")[2]))
        self.metadata = {"tokenizer.chat_template": "any"}
        self.input_ids, self.n_tokens = array("i"), 0

    def token_eos(self):
        return -1

    token_bos = token_eos

    def tokenize(self, text, **options):
        return list(text)

    def longest_token_prefix(self, first, second):
        return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))

    def generate(self, tokens, **options):
        self.input_ids, self.n_tokens = array("i", tokens), len(tokens)
        yield 0

    def create_completion(self, prompt, grammar, **options):
        reply = next(self.replies)
        if reply == "crash":
            print("out of memory for this context size", file=sys.stderr, flush=True)
            os._exit(9)
        pieces = json.dumps(reply) if grammar else reply
        if reply == "endless":
            pieces = itertools.chain('{"answer": "', itertools.repeat("a"))
        next(self.generate(prompt))
        for piece in pieces:
            yield {"choices": [{"text": piece, "finish_reason": None}]}
            self.input_ids.append(ord(piece))
            self.n_tokens += 1
            if reply == "endless":
                time.sleep(0.001)
        yield {"choices": [{"text": "", "finish_reason": "stop"}]}
