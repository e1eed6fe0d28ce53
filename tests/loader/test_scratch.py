# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What prefill's operations allocate at GLM-5's shapes, against what `plan` counts."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.kernels.launches import recorded
from vllm.kernels.common.batch import Batch
from vllm.kernels.common.dispatch import KernelSet
from vllm.kernels.common.model_shape import GLM_5
from vllm.kernels.common.operation import all_uses
from vllm.kernels.gguf import triton_launch
from vllm.transformers_utils.gguf.planning.footprint import Layout
from vllm.transformers_utils.gguf.planning.working_memory import Workload, scratch_bytes
from vllm.utils import kernel_scratch

CONFIG = {
    "hidden_size": GLM_5.hidden,
    "intermediate_size": GLM_5.mlp_width,
    "moe_intermediate_size": GLM_5.expert_width,
    "num_experts_per_tok": GLM_5.routes,
}
INDEXER = {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
BACKENDS = KernelSet.CUDA_PREFILL, KernelSet.TRITON
BOUNDS = {
    "matmul": kernel_scratch.UNPACKED_BYTES,
    "matmul_by_head": kernel_scratch.UNPACKED_BYTES,
    "moe": kernel_scratch.EXPERTS_BYTES,
    "select": kernel_scratch.INDEXER_BYTES,
    "attend": 0,
}


class Allocations(TorchDispatchMode):
    now = peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or op._schema.is_mutable):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self.add(nbytes := tensor.untyped_storage().nbytes())
                weakref.finalize(tensor.untyped_storage(), self.add, -nbytes)
        return result

    def add(self, nbytes):
        self.now += nbytes
        self.peak = max(self.peak, self.now)


def scratch_by_operation(ranks, tokens, backend=KernelSet.CUDA_PREFILL):
    with_cuda = backend is KernelSet.CUDA_PREFILL
    peaks = dict.fromkeys(BOUNDS, 0)
    batch = Batch(tokens, torch.bfloat16, torch.device("meta"), length=1 << 20)
    for use in all_uses(GLM_5.on_a_rank(ranks)):
        if (operation := use.operation).name in BOUNDS:
            given = operation.operands(batch)
            with recorded(with_cuda), Allocations() as allocated:
                kept = operation.run(given)  # noqa: F841
            assert operation.kernels.last_choice is backend
            scratch = allocated.peak - allocated.now
            peaks[operation.name] = max(peaks[operation.name], scratch)
    return peaks


@pytest.mark.parametrize("ranks, tokens", [(8, 8192), (1, 8192), (8, 50_001)])
def test_scratch_is_bounded(ranks, tokens):
    for name, peak in scratch_by_operation(ranks, tokens).items():
        assert peak <= BOUNDS[name] * 1.001 and (peak or name == "attend"), name


@pytest.mark.parametrize("ranks", [1, 4, 8])
def test_plan_counts_it(ranks):
    counted = scratch_bytes(CONFIG, Layout(tensor_parallel=ranks))
    peak = max(max(scratch_by_operation(ranks, 8192, b).values()) for b in BACKENDS)
    assert peak == pytest.approx(counted, rel=0.01)
    with_top_k = scratch_bytes(CONFIG | INDEXER, Layout(tensor_parallel=ranks))
    assert with_top_k == counted + 8192 * 2048 * 4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ranks, tokens", [(8, 2048), (8, 16_384), (1, 50_001)])
def test_plan_scratch_for_any_batch_covers_each_backend(backend, ranks, tokens):
    layout, workload = Layout(tensor_parallel=ranks), Workload(batch_tokens=tokens)
    counted = scratch_bytes(CONFIG | INDEXER, layout, workload)
    assert max(scratch_by_operation(ranks, tokens, backend).values()) <= counted


def test_plan_scratch_for_huge_batch_equals_triton_limit():
    counted = scratch_bytes(CONFIG, Layout(), Workload(batch_tokens=1 << 20))
    assert counted == triton_launch.SCRATCH_BYTES
