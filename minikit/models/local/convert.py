"""A program that turns a SmolLM2 checkpoint into a GGUF file of 8-bit weights, without PyTorch.

Usage: convert.py FOLDER TARGET. After each tensor it prints how many are done, and of how many.
"""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy


def convert(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    checkpoint = Checkpoint(folder / "model.safetensors")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(target, "llama")
    describe_network(writer, config)
    describe_tokenizer(writer, folder, config)

    # All tensors are announced first, so that only one need be in memory at a time.
    for name, entry in checkpoint.entries.items():
        kind = stored_type(entry["shape"])
        shape = gguf.quant_shape_to_byte_shape(entry["shape"], kind)
        new_name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor_info(new_name, shape, numpy.uint8, int(numpy.prod(shape)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, name in enumerate(checkpoint.entries, 1):
        tensor = checkpoint.read(name)
        if "q_proj" in name:
            tensor = interleaved(tensor, config["num_attention_heads"])
        elif "k_proj" in name:
            tensor = interleaved(tensor, config["num_key_value_heads"])
        writer.write_tensor_data(gguf.quantize(tensor, stored_type(tensor.shape)))
        print(done, len(checkpoint.entries), flush=True)
    writer.close()


class Checkpoint:
    """A safetensors file of bfloat16, which that format's own library cannot give to numpy."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
        self._data = numpy.memmap(path, mode="r", offset=8 + len(header))
        self.entries: dict[str, Any] = json.loads(header)
        self.entries.pop("__metadata__", None)

    def read(self, name: str) -> Any:
        entry = self.entries[name]
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is stored as {entry['dtype']}, not BF16")
        start, end = entry["data_offsets"]
        upper_halves = numpy.asarray(self._data[start:end]).view("<u2").astype(numpy.uint32)
        return (upper_halves << 16).view(numpy.float32).reshape(entry["shape"])


def stored_type(shape: list[int]) -> Any:
    types = gguf.GGMLQuantizationType
    return types.Q8_0 if len(shape) == 2 else types.F32


def interleaved(weights: Any, heads: int) -> Any:
    """The checkpoint rotates a head's first half against its second; llama.cpp, adjacent rows."""
    halves = weights.reshape(heads, 2, -1, weights.shape[1])
    return halves.swapaxes(1, 2).reshape(weights.shape)


def describe_network(writer: Any, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def describe_tokenizer(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    options = json.loads((folder / "tokenizer_config.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(options["chat_template"])


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
