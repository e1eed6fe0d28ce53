# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Chooses a node's all-reduce by measuring. See docs/collectives.md.

`choice` runs in the launching process, `probe` in processes of its own, and `serving`
in the workers.
"""

from vllm.distributed.collectives.choice import choose_all_reduce, prefill_all_reduce_us

__all__ = ["choose_all_reduce", "prefill_all_reduce_us"]
