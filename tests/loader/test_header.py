# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Properties of the header parser, on seeded random input."""

import random
import struct
import tracemalloc

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGUFValueType

from tests import ordinary
from tests.models import path_of, write
from tools.check import fuzz_header
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.format import header
from vllm.transformers_utils.gguf.format.header import read_header

INTEGERS = [kind for kind in GGUFValueType if "INT" in kind.name]


def random_text(rng):
    return "".join(rng.choices("az.\0\n\x1b{}é模🙂", k=rng.randrange(12)))


def random_value(rng, kind):
    if kind in INTEGERS:
        limits = np.iinfo(kind.name.lower())
        return rng.choice([limits.min, limits.max, rng.randint(limits.min, limits.max)])
    if kind == GGUFValueType.STRING:
        return random_text(rng)
    return (
        rng.random() < 0.5 if kind == GGUFValueType.BOOL else rng.randint(-99, 99) / 8
    )


def random_file(path, rng):
    """Writes a file with the gguf package, and returns what it holds."""
    typed, tensors, shapes = (
        {},
        {},
        {},
    )
    for index in range(rng.randrange(12)):
        kind = rng.choice([k for k in GGUFValueType if k != GGUFValueType.ARRAY])
        values = [random_value(rng, kind) for _ in range(rng.randint(1, 5))]
        choices = [(values[0], kind), (values, GGUFValueType.ARRAY, kind)]
        typed[f"{index}{random_text(rng)}"] = rng.choice(choices)
    for index in range(rng.randint(1, 5)):
        kind, (values, size) = rng.choice(list(GGML_QUANT_SIZES.items()))
        *rows, blocks = (rng.randint(1, 3) for _ in range(rng.randint(1, 4)))
        data = np.frombuffer(
            rng.randbytes(int(np.prod(rows)) * blocks * size), np.uint8
        )
        tensors[f"t{index}"] = data.reshape(*rows, -1), kind
        shapes[f"t{index}"] = (*rows, blocks * values)
    write(path, typed, tensors, alignment := rng.choice([8, 32, 256]))
    metadata = {key: value for key, (value, *_) in typed.items()}
    return metadata | {"general.alignment": alignment}, tensors, shapes


def test_what_was_written_is_read(tmp_path):
    path = tmp_path / "m.gguf"
    for seed in range(200):
        metadata, tensors, shapes = random_file(path, random.Random(seed))
        found, content = read_header(path), path.read_bytes()
        assert found.metadata == metadata, seed
        assert {tensor.name: tensor.shape for tensor in found.tensors} == shapes, seed
        for tensor in found.tensors:
            data, kind = tensors[tensor.name]
            stored = content[tensor.offset : tensor.offset + tensor.nbytes]
            assert (tensor.type, stored) == (kind, data.tobytes()), seed


@pytest.mark.parametrize("seed", range(3))
def test_every_prefix_is_cut_short(tmp_path, seed):
    random_file(path := tmp_path / "m.gguf", random.Random(seed))
    last = read_header(path).tensors[-1]
    with path.open("r+b") as file:
        for size in range(last.offset + last.nbytes - 1, 0, -1):
            file.truncate(size)
            with pytest.raises(GGUFError, match="cut short"):
                read_header(path)


def test_damage_raises_only_our_error(tmp_path):
    files = [path_of("glm52"), path_of("deepseek_v3")]
    files += [ordinary.convert(n, tmp_path / n) for n in ("llama3", "glm4moe")]
    samples, outcomes = list(map(fuzz_header.Sample.of, files)), set()
    for seed in range(800):
        fuzz_header.write_case(path := tmp_path / f"seed-{seed}.gguf", samples, seed)
        outcomes.add(fuzz_header.outcome(path))
        path.unlink()
    assert outcomes == {"accepted", "refused"}


def key(name, kind, value):
    return struct.pack("<Q", len(name)) + name + struct.pack("<I", kind) + value


def array(kind, count, items=b""):
    return key(b"array", GGUFValueType.ARRAY, struct.pack("<IQ", kind, count) + items)


def text(size):
    return struct.pack("<Q", size) + b"\xff" * size


BEYOND = {
    "array items": array(GGUFValueType.UINT8, header.MAX_ARRAY_ITEMS),
    "arrays": array(GGUFValueType.ARRAY, header.MAX_ARRAYS),
    "bytes for a name": key(b"k" * (header.MAX_NAME_BYTES + 1), 0, b"\0"),
    "more than": key(
        b"k", GGUFValueType.STRING, struct.pack("<Q", header.MAX_HEADER_BYTES)
    ),
}


@pytest.mark.parametrize("limit", BEYOND)
def test_limits_are_checked_before_anything_is_built(tmp_path, limit):
    """Each is passed by the last key, after values that would take many megabytes."""
    strings = struct.pack("<IQ", GGUFValueType.STRING, 50_000) + text(20) * 50_000
    keys = [
        key(b"strings", GGUFValueType.ARRAY, strings),
        key(b"long", GGUFValueType.STRING, text(4 << 20)),
        BEYOND[limit],
    ]
    path = tmp_path / "m.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)) + b"".join(keys))
    tracemalloc.start()
    try:
        with pytest.raises(GGUFError, match=f"claims .*{limit}"):
            read_header(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
