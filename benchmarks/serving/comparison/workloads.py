# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What both engines are asked to do, and the figures that come of it."""

import ctypes
from typing import NamedTuple


class Workload(NamedTuple):
    streams: int
    prompt: int
    tokens: int
    """Decoded for each stream, after the one that the prefill gives."""
    prefill_figure: str | None = None
    decode_figure: str | None = None

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """The same prompts as llama-batched-bench's.

        It draws token ids from C's unseeded `rand`, and spends the first 16 on warm-up.
        """
        libc = ctypes.CDLL(None)
        libc.srand(1)
        ids = [libc.rand() % vocabulary for _ in range(16 + self.streams * self.prompt)]
        return [ids[i : i + self.prompt] for i in range(16, len(ids), self.prompt)]

    def figures(self, prefill: float, decode: float) -> dict[str, float]:
        rates = {self.prefill_figure: prefill, self.decode_figure: decode}
        return {name: rate for name, rate in rates.items() if name}


class Figure(NamedTuple):
    title: str
    unit: str = "tokens/s"


FIGURES = {
    "decode": Figure("Decode, one stream"),
    "prefill": Figure("Prefill, 512 tokens"),
    "streams": Figure("16 streams, total"),
    "long_prefill": Figure("Prefill, {long:,} tokens"),
    "long_decode": Figure("Decode after {long:,} tokens"),
    "load": Figure("Launch to first token", "s"),
    "memory": Figure("Peak resident memory", "GB"),
}
SHORT = (
    Workload(streams=1, prompt=16, tokens=64, decode_figure="decode"),
    Workload(streams=1, prompt=512, tokens=1, prefill_figure="prefill"),
    Workload(streams=16, prompt=8, tokens=24, decode_figure="streams"),
)


def long(prompt: int) -> Workload:
    return Workload(
        streams=1,
        prompt=prompt,
        tokens=48,
        prefill_figure="long_prefill",
        decode_figure="long_decode",
    )
