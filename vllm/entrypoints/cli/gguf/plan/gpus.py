# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The GPUs that can be named, and what `vllm serve` does by default on each."""

import argparse

import regex as re

from vllm.platforms.gpu_survey import Gpu

GIB = 1 << 30
# A little under each card's nominal size, since the driver keeps some.
KNOWN_GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("rtx-pro-6000", 95 * GIB, capability=120),
        Gpu("rtx-5090", 31 * GIB, capability=120),
        Gpu("b200", 178 * GIB, capability=100),
        Gpu("h200", 139 * GIB, capability=90),
        Gpu("h100", 78 * GIB, capability=90),
        Gpu("a100", 78 * GIB, capability=80),
    )
}


def plain_name(name: str) -> str:
    return re.sub(r"[ _]", "-", name.lower())


def parse_gpu(text: str) -> Gpu:
    if known := KNOWN_GPUS.get(plain_name(text)):
        return known
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *(g|gb|gib)?", text.lower()):
        return Gpu(f"{match[1]} GiB", int(float(match[1]) * GIB))
    raise argparse.ArgumentTypeError(f"give GiB, or one of {', '.join(KNOWN_GPUS)}")


def smallest_gpu(gpus: list[Gpu]) -> Gpu | None:
    """None if there is none, or one does not tell its memory."""
    gpu = min(gpus, key=lambda gpu: gpu.memory_bytes, default=None)
    return gpu if gpu and gpu.memory_bytes else None


def default_batch(gpu: Gpu) -> tuple[int, int]:
    """The most tokens and requests in a step.

    Upstream asks its own platform for these, and a test holds the two together.
    """
    if gpu.memory_bytes >= 160 * GIB:
        return 16_384, 1024
    is_slow = "a100" in plain_name(gpu.name) or gpu.capability == 121
    return (2048, 256) if is_slow or gpu.memory_bytes < 70 * GIB else (8192, 1024)


def may_lack_nvlink(gpu: Gpu) -> bool:
    """True also if only its size is known."""
    return gpu.capability is None or gpu.capability == 89 or gpu.capability // 10 == 12
