# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm serve` and `vllm gguf check` end with the same one line for a broken file."""

import json
import re
import shutil
import signal
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.models import (
    config_folder,
    copy_shards,
    metadata_of,
    path_of,
    raw_tensors,
    rewrite,
    shards,
    values_of,
    write,
    write_shards,
)
from vllm.entrypoints.cli.main import main
from vllm.transformers_utils.gguf.resolve import resolve_tokenizer

CASES = {}
NORM = b"blk.1.ffn_norm.weight"


def case(name, message):
    """Registers what makes the arguments. `message` spans the cause and the remedy."""

    def register(make):
        CASES[name] = make, message

    return register


def holding(content):
    def make(folder):
        (folder / "m.gguf").write_bytes(content)
        return [folder / "m.gguf"]

    return make


def changed(metadata=None, tensors=None):
    return lambda folder: [rewrite("glm52", folder / "m.gguf", metadata, tensors)]


def entry_changed(skipped, content):
    """Overwrites part of a vector's entry: its name, rank, size, type or offset."""
    data = bytearray(path_of("glm52").read_bytes())
    start = data.index(NORM) + skipped
    data[start : start + len(content)] = content
    return holding(data)


def header(*counts, rest=b""):
    return holding(b"GGUF" + struct.pack("<IQQ", 3, *counts) + rest)


KEY = struct.pack("<Q", 1) + b"k" + struct.pack("<I", gguf.GGUFValueType.ARRAY)
INTEGERS = np.zeros(256, np.int32), gguf.GGMLQuantizationType.I32
AGAIN = ".*Download the file again"
CASES |= {
    "cut short": (holding(path_of("glm52").read_bytes()[:-99]), f"cut short{AGAIN}"),
    "empty": (holding(b""), f"is empty{AGAIN}"),
    "lfs": (holding(b"version https://git-lfs.github.com"), "pointer.*git lfs pull"),
    "html": (holding(b"\xef\xbb\xbf\n<html>429"), f"an HTML page{AGAIN}"),
    "big-endian": (holding(b"GGUF\0\0\0\3" + bytes(16)), "big-endian.*little-endian"),
    "architecture": (
        changed({"general.architecture": "new\x1b[2J"}),
        r"architecture, new\\x1b\[2J, is not supported.*glm-dsa.*llama",
    ),
    "unknown type": (
        entry_changed(len(NORM) + 12, struct.pack("<I", 99)),
        "ffn_norm.weight has the unknown type 99.*another quantization",
    ),
    "type without kernels": (
        changed(tensors={NORM.decode(): INTEGERS}),
        "the unsupported type I32. Use a quantization made of .*Q4_K",
    ),
    "pre-tokenizer": (changed({"tokenizer.ggml.pre": "new"}), "unknown.*--tokenizer"),
    "lora": (changed({"general.type": "adapter"}), r"\(a LoRA\).*model's own file"),
    "projector": (
        lambda folder: [write(folder / "m.gguf", {"general.architecture": "clip"}, {})],
        "a multimodal projector.*model's own file",
    ),
    "missing tensor": (
        changed(tensors={NORM.decode(): None}),
        f"lacks the tensors blk.1.ffn_norm.weight{AGAIN}",
    ),
    "duplicate": (entry_changed(0, b"blk.0"), f"blk.0.ffn_norm.weight twice{AGAIN}"),
    "overlap": (entry_changed(len(NORM) + 16, bytes(8)), f"overlaps{AGAIN}"),
    "misshapen": (
        changed(tensors={NORM.decode(): np.ones((2, 128))}),
        rf"shape \[2, 128\], but the model needs \[256\]{AGAIN}",
    ),
    "half of kv_b": (
        changed(tensors={"blk.1.attn_k_b.weight": None}),
        f"lacks the tensors blk.1.attn_k_b.weight .*kv_b_proj{AGAIN}",
    ),
    "count": (header(0, 2**40), f"keys, over the limit of 16384{AGAIN}"),
    "length": (header(0, 1, rest=b"\xff" * 8), f"claims more than{AGAIN}"),
    "nesting": (
        header(0, 1, rest=KEY + struct.pack("<IQ", 9, 1) * 5000),
        f"nests arrays more than 4 deep{AGAIN}",
    ),
}
SHARDS = ".*Put all shards of one quantization in one folder"


@case("missing shard", f"missing shards: glm5-00002-of-00003.gguf{SHARDS}")
def _(folder):
    first, second, _ = copy_shards("glm5", folder)
    second.unlink()
    return [first]


@case("renamed shard", f"its name does not fit its header{SHARDS}")
def _(folder):
    return [shutil.copy(shards("glm5")[0], folder / "m.gguf")]


def two_shards(folder, later):
    """Two layers of one model, and its other tensors as `later` gives them."""
    early = {n: t for n, t in raw_tensors("glm52").items() if n < "blk.2"}
    rest = {n: later(n) for n in raw_tensors("glm52") if n not in early}
    return write_shards(folder, "m", metadata_of("glm52"), [early, rest])[:1]


@case(
    "shard of a model of other depth", f"00002-of-00003.gguf: .*another model{SHARDS}"
)
def _(folder):
    first, second, _ = copy_shards("glm5", folder)
    groups = [{}, raw_tensors("glm52"), {}]
    write_shards(folder, "other", metadata_of("glm52"), groups)[1].replace(second)
    return [first]


@case("shard of a model of other width", f"00002-of-00002.gguf: .*the shape{SHARDS}")
def _(folder):
    raw = raw_tensors("glm52")
    return two_shards(folder, lambda n: np.ones(512) if "_norm" in n else raw[n])


@case(
    "shard of another quantization", f"00002-of-00002.gguf: .*another quant.*{SHARDS}"
)
def _(folder):
    raw, values, kind = (
        raw_tensors("glm52"),
        values_of("glm52"),
        gguf.GGMLQuantizationType.Q4_1,
    )

    def later(name):
        is_float = raw[name][1].name == "F32"
        return raw[name] if is_float else (gguf.quantize(values[name], kind), kind)

    return two_shards(folder, later)


@case("config", "contradicts it: hidden_size is 512 there.*drop --hf-config-path")
def _(folder):
    original = config_folder(folder / "hf", "glm52", hidden_size=512)
    return [shutil.copy(path_of("glm52"), folder), "--hf-config-path", original]


@case("lost head", "tie_word_embeddings is False there.*drop --hf-config-path")
def _(folder):
    original = config_folder(folder / "hf", "glm52")
    return [
        *changed(tensors={"output.weight": None})(folder),
        "--hf-config-path",
        original,
    ]


@case("malformed config", "config.json is malformed.*drop --hf-config-path")
def _(folder):
    original = config_folder(folder / "hf", "glm52", rope_parameters=7)
    return [path_of("glm52"), "--hf-config-path", original]


@case("tokenizer", "contradicts it: '<.user.>' is token 700 there.*drop --tokenizer")
def _(folder):
    other = Path(shutil.copytree(resolve_tokenizer(path_of("glm52")), folder / "hf"))
    content = json.loads((other / "tokenizer.json").read_text("utf-8"))
    content["added_tokens"].append({"id": 700, "content": "<|user|>"})
    (other / "tokenizer.json").write_text(json.dumps(content))
    return [shutil.copy(path_of("glm52"), folder), "--tokenizer", other]


@pytest.fixture
def last_words(monkeypatch):
    def run(*arguments):
        """Python prints an exit's message without a traceback."""
        monkeypatch.setattr(sys, "argv", ["vllm", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # or main() sets it
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize("name", CASES)
def test_one_message(last_words, tmp_path, name):
    make, expected = CASES[name]
    arguments = make(tmp_path)
    message = last_words("gguf", "check", *arguments)
    assert message.startswith(f"error: {tmp_path}/") and message.isprintable()
    assert re.search(expected, message)
    loopback = ("--host", "127.0.0.1", "--port", 0)
    assert last_words("serve", *arguments, *loopback) == message
