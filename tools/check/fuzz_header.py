# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Feeds damaged headers to the parser, and to all that reads a header after it.

A case may load, or be refused with a printable GGUFError. Anything else is a fault.
Each case follows from its seed alone, so `--first SEED --cases 1` repeats one.
"""

import argparse
import itertools
import os
import random
import resource
import struct
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf

from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.resolve import resolve
from vllm.transformers_utils.gguf.tokenizers.tokenizer import tokenizer_files

FIXTURES = Path(__file__).parents[2] / "tests/fixtures"

_EDGES = [
    0,
    1,
    2,
    3,
    8,
    9,
    31,
    255,
    2**16,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**63,
    2**64 - 1,
]
_FLOATS = [float("nan"), float("inf"), -1.0, 0.0, 1e-45, 3e38]


@dataclass(frozen=True)
class Sample:
    header: bytes
    size: int
    fields: list[tuple[int, int]]
    """The start and width of the header's parts: counts, names, types and values."""

    @classmethod
    def of(cls, path: Path) -> "Sample":
        reader = gguf.GGUFReader(path)
        fields = []
        for field in (*reader.fields.values(), *(t.field for t in reader.tensors[:24])):
            offset = field.offset
            for part in field.parts[:9]:  # or a vocabulary would take nearly all hits
                width = part.itemsize if part.itemsize > 1 else part.nbytes
                fields += [
                    (offset + at, width) for at in range(0, part.nbytes, width or 1)
                ]
                offset += part.nbytes
        with path.open("rb") as file:
            return cls(file.read(reader.data_offset), path.stat().st_size, fields)


def _damage(data: bytearray, sample: Sample, rng: random.Random) -> None:
    start, width = rng.choice(sample.fields)
    place = slice(start, start + width)
    match rng.randrange(8):
        case 0 | 1:
            data[place] = (rng.choice(_EDGES) % 256**width).to_bytes(width, "little")
        case 2 | 3:
            value = int.from_bytes(data[place], "little") + rng.choice(
                [-2, -1, 1, 2, 32]
            )
            data[place] = (value % 256**width).to_bytes(width, "little")
        case 4:
            data[start : start + 4] = struct.pack("<f", rng.choice(_FLOATS))
        case 5:
            alike = [at for at, other in sample.fields if other == width]
            data[place] = sample.header[(at := rng.choice(alike)) : at + width]
        case 6:
            data[rng.randrange(len(data))] = rng.randrange(256)
        case _:
            data[place] = rng.randbytes(rng.randrange(2 * width + 1))


def write_case(path: Path, samples: Sequence[Sample], seed: int) -> None:
    """The weights are a hole in the file."""
    rng = random.Random(seed)
    sample = rng.choice(samples)
    data = bytearray(sample.header)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        _damage(data, sample, rng)
    path.write_bytes(data)
    os.truncate(path, rng.randrange(len(data)) if rng.random() < 0.03 else sample.size)


def outcome(path: Path) -> str:
    try:
        resolved = resolve(str(path))
        tokenizer_files(resolved.model)
    except GGUFError as error:
        if not (str(error).isprintable() and str(error).startswith(str(path))):
            raise AssertionError(f"A bad message: {str(error)!r}") from error
        return "refused"
    return "accepted"


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: the fixtures")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int)
    args = parser.parse_args()
    whole = (
        path for path in sorted(FIXTURES.glob("*/*.gguf")) if "-of-" not in path.name
    )
    samples = [Sample.of(path) for path in args.files or whole]
    counts: Counter[str] = Counter()
    deadline, slowest, before = time.monotonic() + args.seconds, 0.0, _peak_mib()
    with tempfile.TemporaryDirectory(prefix="vllm-fuzz-") as folder:
        path = Path(folder, "case.gguf")
        for seed in itertools.islice(itertools.count(args.first), args.cases):
            if time.monotonic() > deadline:
                break
            write_case(path, samples, seed)
            start = time.process_time()
            try:
                counts[outcome(path)] += 1
            except KeyboardInterrupt:
                break
            except BaseException:  # a panic in Rust is no Exception
                counts["faults"] += 1
                print(f"Seed {seed}:\n{traceback.format_exc()}", flush=True)
            slowest = max(slowest, time.process_time() - start)
    growth = _peak_mib() - before
    print(
        f"{counts.total()} cases: {counts['accepted']} accepted, {counts['refused']} "
        f"refused, {counts['faults']} faults. The slowest took {slowest:.2f} s of the "
        f"processor, and peak memory grew by {growth:.0f} MiB."
    )
    sys.exit(counts["faults"] > 0)


if __name__ == "__main__":
    main()
