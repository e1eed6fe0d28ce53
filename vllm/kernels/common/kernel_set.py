# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Chooses between the Triton kernels and the C++ ones."""

import os

import torch

from vllm.kernels.common import native

SETTING = "VLLM_GGUF_KERNELS"


def choice() -> str:
    """Two choices differ from `auto` in one way each.

    With `serial`, no CUDA kernel starts before the last ends. With `repeatable`, none
    serves whose sums depend on the order in which its thread blocks run.
    """
    chosen = os.environ.get(SETTING, "auto")
    if chosen not in ("auto", "serial", "repeatable", "triton"):
        raise ValueError(
            f"{SETTING} is {chosen!r}. Set it to auto, serial, repeatable or triton."
        )
    return chosen


def uses_triton(device: torch.device) -> bool:
    return choice() == "triton" or device.type != "cpu"


def describe(device: torch.device) -> str:
    """Names the kernel set for the log. Raises if it cannot run on the device."""
    if not uses_triton(device):
        return f"C++ ({native.level()}, {torch.get_num_threads()} threads)"
    from vllm.kernels.common.numerics import INTERPRETED

    if INTERPRETED:
        return "Triton (interpreted, which is very slow)"
    if device.type == "cpu":
        raise ValueError(
            f"{SETTING}=triton needs a GPU. Unset it, or set TRITON_INTERPRET=1 to "
            "interpret the GPU's kernels on this CPU."
        )
    return "Triton"
