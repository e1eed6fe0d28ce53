# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps a CPU worker's resident memory to what it uses."""

import contextlib
import ctypes

_LARGE_STEP = 1024  # tokens. A smaller step would notice the cost of fresh pages


class UntouchedZeros(contextlib.nullcontext):
    """Does nothing, since `CpuOnlyPlatform.zeroed_bytes` leaves pages untouched."""


def after_step(tokens: int) -> None:
    """Returns freed activations to the system after a large step.

    glibc would keep them as gaps in its heap, which grow with a prompt. Giving each
    large tensor its own mapping avoids that too, but costs page faults in every layer.
    """
    if tokens >= _LARGE_STEP:
        ctypes.CDLL(None).malloc_trim(0)
