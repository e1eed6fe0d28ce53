# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A CPU worker holds only the memory that it uses."""

import subprocess
import sys

import psutil
import pytest
import torch

from vllm.v1.worker.utils import _allocate_kv_cache_buffer

# Every other block is kept, so the freed ones are gaps inside the heap.
GAPS = """
import psutil, torch
from vllm.v1.worker.cpu.resident_memory import after_step

torch.ones(30 << 20, dtype=torch.int8)  # glibc now takes smaller blocks from its heap
blocks = [torch.ones(8 << 20, dtype=torch.int8) for _ in range(32)]
before = psutil.Process().memory_info().rss
del blocks[::2]
after_step(2048)
print((before - psutil.Process().memory_info().rss) >> 20)
"""


def test_freed_activations_leave_no_gaps(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", GAPS], cwd=tmp_path)
    assert int(output.split()[-1]) >= 15 * 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU holds the cache")
def test_a_cache_takes_no_memory_until_it_is_used():
    before = psutil.Process().memory_info().rss
    cache = _allocate_kv_cache_buffer(1 << 30, torch.device("cpu"))
    assert psutil.Process().memory_info().rss - before < 1 << 28
    assert len(cache) == 1 << 30 and not cache[-9999:].any()
