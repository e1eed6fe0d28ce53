# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The layers that the autotuner times. No CUDA kernel runs."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.kernels.layer_stack import get_attention_shape, get_moe_shape
from vllm.kernels.common import cuda_library, native, self_check, tuning
from vllm.kernels.common.autotune_workload import NUM_LAYERS, Deployment, OperationBlock
from vllm.kernels.common.backend_status import STATUS, KernelGroup
from vllm.kernels.common.batch import Batch
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.fused import autotune, autotune_blocks
from vllm.kernels.fused.autotune import FusedBlocks, make_workloads
from vllm.kernels.fused.autotune_blocks import AttentionBlock, MoeBlock
from vllm.kernels.fused.samples import CacheShape, Drawn
from vllm.kernels.gguf.cuda_plan import L2_PREFETCH_NEXT
from vllm.kernels.gguf.operations.matmul import Matmul
from vllm.kernels.gguf.operations.matmul_by_head import MatmulByHead
from vllm.kernels.gguf.operations.moe import Moe
from vllm.kernels.gguf.samples import Shape

CPU = torch.device("cpu")
MODEL = replace(GLM_5_RANK, hidden=256, q_lora=256, heads=1, experts=16, top_k=32)
DEPLOYMENT = Deployment(torch.bfloat16, CPU, context_length=64, has_all_reduce=True)
CACHE = CacheShape(MODEL.top_k, block_size=16, is_fp8=False)
ATTENTION = AttentionBlock(get_attention_shape(MODEL), CACHE)
REUSING_TOP_K = AttentionBlock(ATTENTION.shape._replace(indexer=()), CACHE)
# `q_b` takes the hidden state, which has as many columns as the query LoRA.
WITHOUT_QUERY_LORA = REUSING_TOP_K.shape._replace(weights=ATTENTION.shape.weights[1:])
MOE = MoeBlock(get_moe_shape(MODEL))
DENSE_MLP = MoeBlock(type(MOE.shape)(shared=MOE.shape.shared))
EXPERTS = Moe(*MOE.shape.routed, MODEL.experts, MODEL.routes)
QKV, O_PROJ, GATE_UP, DOWN, LM_HEAD = (
    Matmul((Shape.of("Q4_0", rows, 256),)) for rows in (96, 256, 128, 64, 1024)
)

pytestmark = pytest.mark.skipif(
    not native.library_path("scalar").exists(),
    reason="packing weights on the CPU needs the C++ kernels",
)


def get_workloads(attention=(), moe=(), operations=()):
    blocks = FusedBlocks(Counter(dict(attention)), Counter(dict(moe)))
    with mock.patch.object(cuda_library, "takes", lambda x: True):
        return make_workloads(blocks, Counter(dict(operations)), DEPLOYMENT)


def get_layers(**blocks):
    return [(each.blocks, each.count) for each in get_workloads(**blocks)]


def test_each_block_is_in_a_workload_and_the_most_common_layer_is_first():
    other_moe = MoeBlock(get_moe_shape(replace(MODEL, outward="Q6_K")))
    o_proj = Matmul((ATTENTION.shape.weights[-1],))
    assert get_layers(
        attention={ATTENTION: 20, REUSING_TOP_K: 58},
        moe={DENSE_MLP: 3, MOE: 70, other_moe: 5},
        operations={o_proj: 78, EXPERTS: 70, LM_HEAD: 1},
    ) == [
        ((REUSING_TOP_K, MOE), 70),
        ((ATTENTION, other_moe), 20),
        ((REUSING_TOP_K, DENSE_MLP), 3),
        ((OperationBlock(LM_HEAD),), 1),
    ]


@pytest.mark.parametrize(
    "moe, mlp, expected",
    [
        ({}, [GATE_UP, DOWN], {QKV, O_PROJ, GATE_UP, DOWN}),
        ({}, [EXPERTS], {QKV, O_PROJ, EXPERTS}),
        ({MOE: 4}, [EXPERTS], {QKV, O_PROJ, MOE}),
    ],
)
def test_gqa_layer_has_its_unfused_operations(moe, mlp, expected):
    operations = dict.fromkeys([QKV, O_PROJ, *mlp], 4) | {LM_HEAD: 1}
    main, lm_head = get_workloads(moe=moe, operations=operations)
    assert {getattr(block, "operation", block) for block in main.blocks} == expected
    assert main.times_prefill and lm_head.blocks == (OperationBlock(LM_HEAD),)


def test_no_workload_without_cuda_kernels_for_it():
    blocks = FusedBlocks(Counter([ATTENTION]), Counter([MOE]))
    assert not make_workloads(blocks, Counter([QKV]), DEPLOYMENT)
    assert not get_workloads(operations={Matmul((Shape.of("F32", 64, 256),)): 1})


def test_crossover_is_not_timed_with_dcp_or_unfused_mla():
    sharded = AttentionBlock(ATTENTION.shape, CACHE._replace(ranks=2))
    k_b = {MatmulByHead(1, ATTENTION.shape.weights[3]): 1}
    assert get_workloads({ATTENTION: 1}, {MOE: 1}, k_b)[0].times_prefill
    assert not get_workloads({sharded: 1}, {MOE: 1}, k_b)[0].times_prefill
    assert not get_workloads({}, {MOE: 1}, k_b)[0].times_prefill


def test_registered_blocks_are_counted_once_unless_disabled(monkeypatch):
    monkeypatch.setattr(STATUS, "disabled", {KernelGroup.FUSED_MOE: "it failed"})
    autotune.pop_registered_blocks()
    for _ in range(2):
        autotune.register_attention(ATTENTION.shape, CACHE)
        autotune.register_moe(MOE.shape)
    assert autotune.pop_registered_blocks() == ({ATTENTION: 2}, {})
    assert autotune.pop_registered_blocks() == ({}, {})


def test_cache_key_has_the_shapes_but_no_address_or_device():
    text = repr(get_workloads({ATTENTION: 1}, {MOE: 1}, {LM_HEAD: 1}))
    assert all(part in text for part in ("Q5_K", "rows=1024", "bfloat16", "top_k=32"))
    assert " at 0x" not in text and "cpu" not in text


@pytest.mark.parametrize("num_tokens", [1, 256])
def test_decode_run_asks_for_cases_of_its_batch_size(num_tokens):
    (workload,) = get_workloads({ATTENTION: 1}, {MOE: 1})
    runs = workload.build(num_tokens)
    with mock.patch.object(cuda_library, "launch"), tuning.trying({}) as asked:
        outputs = runs.decode()
    assert [output.shape for output in outputs] == [(num_tokens, MODEL.hidden)] * 2
    assert any(case.startswith(L2_PREFETCH_NEXT) for case in asked)
    assert all(case.endswith(f", {num_tokens} tokens") for case in asked)
    assert cuda_library.get_max_decode_tokens(CPU) == 128


@pytest.mark.parametrize(
    "block",
    [
        ATTENTION,
        AttentionBlock(REUSING_TOP_K.shape, CACHE._replace(is_fp8=True)),
        AttentionBlock(WITHOUT_QUERY_LORA, CACHE._replace(top_k=0)),
        MOE,
        MoeBlock(MOE.shape._replace(shared=(), num_local_experts=8)),
        DENSE_MLP,
    ],
    ids=["indexer", "fp8", "dense MLA", "moe", "expert parallel", "dense MLP"],
)
def test_prefill_run_gives_each_layer_its_own_finite_output(block):
    layers = block.build(Batch(130, torch.bfloat16, CPU, length=128))
    outputs = [layer.prefill() for layer in layers]
    assert all(output.isfinite().all() and output.any() for output in outputs)
    assert outputs[0].shape == (130, MODEL.hidden)
    assert not torch.equal(outputs[0], outputs[1])
    addresses = {layer.first_weights[-1].data.data_ptr() for layer in layers}
    assert len(addresses) == NUM_LAYERS


@pytest.mark.parametrize("num_tokens, num_requests", [(4, 4), (256, 33)])
def test_requests_and_layers_read_different_cache_blocks(
    num_tokens, num_requests, monkeypatch
):
    monkeypatch.setattr(autotune_blocks, "get_l2_bytes", lambda device: 1 << 30)
    weights = REUSING_TOP_K.shape.draw(Drawn(torch.bfloat16, CPU))
    batch = Batch(num_tokens, torch.bfloat16, CPU, length=256)
    steps = autotune_blocks._make_steps(batch, CACHE._replace(block_size=1), weights)
    caches = [step.latents for step in steps]
    blocks = torch.cat([cache.context.block_table for cache in caches])
    assert len(blocks) == NUM_LAYERS * num_requests
    assert len(blocks.unique()) == blocks.numel()
    for cache in caches:
        assert cache.context.requests.max() == num_requests - 1
        assert max(blocks.max(), cache.slots.max()) < len(cache.rows)


def test_recheck_runs_earlier_checks_at_the_sizes_that_changed_kernels(monkeypatch):
    earlier = self_check._Check(QKV, torch.bfloat16, CPU, self_check.batch_sizes(1024))
    small = self_check._Check(DOWN, torch.bfloat16, CPU, self_check.batch_sizes(64))
    groups = KernelGroup.DECODE_GEMM, KernelGroup.PREFILL_GEMM
    monkeypatch.setattr(
        self_check, "_served_by", dict.fromkeys(groups, {earlier, small})
    )
    monkeypatch.setattr(self_check, "check", check := mock.Mock())
    self_check.recheck_batches(range(129, 513))
    check.assert_called_once_with(QKV, torch.bfloat16, CPU, (129, 256, 257, 512))
