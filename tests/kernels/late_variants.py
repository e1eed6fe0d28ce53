# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Fails if a batch or a context would compile a kernel after the start-up check.

Triton's own JIT names each launch's variant. None is compiled or run, so the check's
verdicts are ignored. The interpreter has no JIT, so this needs a process of its own.
"""

import itertools
import sys
from dataclasses import replace
from unittest import mock

import torch
import triton

from tests.kernels.launches import triton_kernels
from tools.check.compile_kernels import AbsentGpu, empty, operations_of
from vllm.kernels.common import self_check
from vllm.kernels.common.batch import Batch
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.sparse_mla.shard import EXCHANGED_TOKENS

MOST, META = 4096, torch.device("meta")
# Narrower than GLM-5, so that the check's operands are small. Tiles follow from rows.
MODEL = replace(GLM_5_RANK, hidden=256, vocabulary=GLM_5_RANK.hidden)
TOP_K, CONTEXT = MODEL.top_k, MODEL.max_length
BATCHES = [*range(1, 300), *range(300, MOST, 37), MOST]
LENGTHS = [1, TOP_K, TOP_K + 1, *range(3000, CONTEXT, 10_007), 24_576, 65_536, CONTEXT]


def operations():
    """Each with the most tokens that it gets."""
    divided = operations_of(replace(MODEL, context_ranks=2))
    whole = dict.fromkeys(operations_of(MODEL), MOST)
    return (dict.fromkeys(divided, EXCHANGED_TOKENS) | whole).items()


def start():
    for operation, most in operations():
        batches = self_check.batch_sizes(most)
        self_check.check(operation, torch.bfloat16, torch.device("cpu"), batches)


def as_a_layer_may_leave_them(given):
    """Inputs that start off a multiple of 16 bytes, or that have their heads first."""
    others = {}
    for name in {"x", "q", "k", "rows", "ids"} & vars(given).keys():
        tensor = getattr(given, name)
        tokens, *row = tensor.shape
        if tensor.ndim == 3:
            others[name] = empty(row[0], tokens, row[1]).transpose(0, 1)
        else:
            wider = tensor.new_empty((*tensor.shape[:-1], tensor.shape[-1] + 1))
            others[name] = wider[..., 1:]
    return given.but(**others)


def serve():
    few = (1, 3, 33, 1003, MOST)
    for operation, most in operations():
        sizes = [(tokens, 1, 32_768) for tokens in BATCHES]
        if "lengths" in operation.per_token:
            sizes += [(tokens, tokens, 32_768) for tokens in BATCHES]
            for tokens, length in itertools.product(few, LENGTHS):
                sizes += [(tokens, requests, length) for requests in (1, tokens)]
        for tokens, requests, length in sizes:
            if tokens > most:
                continue
            batch = Batch(tokens, torch.bfloat16, META, length, requests)
            operation.run(given := operation.operands(batch))
            if tokens in few:
                operation.run(as_a_layer_may_leave_them(given))


def variants(work):
    found = set()
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: (
        found.add((fn.name, key)) or True
    )
    work()
    return found


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu(120))
    self_check.compare = lambda *_: None
    with mock.patch("torch.equal"):
        compiled = variants(start)
    served = variants(serve)
    assert {name.rpartition(".")[2] for name, _ in served} == triton_kernels()
    sys.exit("\n".join(map(str, sorted(served - compiled))) or None)
