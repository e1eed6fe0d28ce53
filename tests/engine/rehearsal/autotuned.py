# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""For `--worker-cls`: its autotuner gets fixed timings and a stopped clock."""

import functools

from vllm.kernels.common import autotune_search
from vllm.kernels.common.timing import Timing
from vllm.kernels.fused import autotune
from vllm.v1.worker.gpu_worker import Worker


def prefer_last_option(runs, device):
    """No default configuration wins, and the prefill kernels always lose."""
    return [
        Timing(100 - 10 * index if run.keywords.get("is_decode", True) else 1000, 0)
        for index, run in enumerate(runs)
    ]


class FixedTimings(Worker):
    def load_model(self, **options):
        autotune_search.Instruments = functools.partial(
            autotune_search.Instruments, timer=prefer_last_option, clock=lambda: 0.0
        )
        # Emulated kernels are slow.
        autotune_search._PRIMARY_BATCH_SIZES = autotune_search._BATCH_SIZES = (1, 8)
        autotune.MAX_CONTEXT_LENGTH = 96
        super().load_model(**options)
