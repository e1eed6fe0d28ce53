# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What CUDA graphs and torch.compile need of a decode step, shown without a GPU."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.launches import recorded
from tests.loader.batches import batch_of
from tests.loader.ranks import rank_model
from tests.models import path_of
from tools.check import make_glm5
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.kernels.common import self_check
from vllm.kernels.common.backend_status import STATUS, BackendRecord
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.common.operation import all_uses
from vllm.kernels.fused import moe_self_test
from vllm.kernels.fused import self_check as attention_self_test
from vllm.kernels.gguf import reference
from vllm.kernels.gguf.panels import pack
from vllm.kernels.sparse_mla import ops
from vllm.kernels.sparse_mla.operations import attend, select
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.quantization.gguf import custom_ops
from vllm.model_executor.model_loader import gguf_kernel_check
from vllm.model_executor.model_loader.gguf_kernel_check import check_kernels
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.generic_indexer import GenericIndexerCache
from vllm.model_executor.models.gguf_deepseek.attention import LatentAttention
from vllm.model_executor.models.gguf_deepseek.layer import DecoderLayer
from vllm.utils.gguf_formats import BY_NAME
from vllm.utils.torch_utils import _encode_layer_name, set_default_torch_dtype
from vllm.v1.attention.backends.mla.token_context import TokenContextBuilder

META = torch.device("meta")
MOE_KERNELS = "moe_route", "moe_gemm_Q4_K", "moe_gemm_Q5_K"


class RealOps(TorchDispatchMode):
    """Runs our ops' real bodies on tensors without values. Reading one then raises."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "vllm":
            return op(*args, **(kwargs or {}))
        with self:
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            return op.redispatch(keys, *args, **(kwargs or {}))


def step(config, model, requests, drafts, mode=CUDAGraphMode.NONE, **inputs):
    """The launches of each layer, as they would be captured."""
    layers, tokens = config.compilation_config.static_forward_context, requests * drafts
    for layer in layers.values():
        if isinstance(layer, MLAAttention | GenericIndexerCache):
            width = getattr(layer, "head_size", 128)
            layer.kv_cache = torch.empty(
                99, 16, width, dtype=torch.bfloat16, device=META
            )
    table = torch.zeros(requests, config.model_config.max_model_len // 16).int()
    batch = batch_of(range(0, tokens + 1, drafts), [9] * requests, table, META)
    builder = TokenContextBuilder(mock.Mock(), [], config, META)
    ids = torch.zeros(tokens, dtype=torch.int64, device=META)
    ends = []
    with recorded(with_cuda=True) as launches, RealOps():
        hooks = [
            module.register_forward_hook(lambda *_: ends.append(len(launches)))
            for module in model.modules()
            if isinstance(module, DecoderLayer)
        ]
        metadata = builder.build_for_cudagraph_capture(batch)
        builder.update_draft_decode_metadata(metadata)
        slots = dict.fromkeys(layers, batch.slot_mapping)
        with set_forward_context(
            dict.fromkeys(layers, metadata),
            config,
            slot_mapping=slots,
            cudagraph_runtime_mode=mode,
        ):
            model(ids, ids, **inputs)
    for hook in hooks:
        hook.remove()
    return [launches[a:b] for a, b in pairwise([0, *ends])]


@contextmanager
def checked_as(passes):
    """Layers are built as on a GPU, whose start-up check gives this answer."""
    with (
        recorded(with_cuda=True),
        mock.patch.object(attention_self_test, "attention_passes", lambda *_: passes),
        mock.patch.object(moe_self_test, "run_moe_self_test", lambda *_: passes),
    ):
        yield


@pytest.fixture
def glm_5(configure, tmp_path, request):
    """A rank of three layers of GLM-5, and of its MTP layer, without values."""
    preset = replace(make_glm5.PRESETS["full"], layers=3, dense_layers=1, vocab=8192)
    make_glm5.write(path := tmp_path / "glm5.gguf", preset)
    size, rank = getattr(request, "param", (8, 0))
    options = {"tensor_parallel_size": size, "max_model_len": 202_752}
    config = configure(path, skip_tokenizer_init=True, **options)
    with checked_as(True), rank_model(config, rank, "meta") as model:
        get_tp_group().all_reduce = torch.clone
        config.speculative_config = mock.Mock(
            draft_model_config=config.model_config, num_speculative_tokens=2
        )
        with set_default_torch_dtype(torch.bfloat16), META:
            draft = DeepSeekMTP(vllm_config=config)
        config.speculative_config = None
        for part in (model, draft):
            for layer in part.to(META).modules():
                layer.cpu_linear = torch.nn.functional.linear
                if isinstance(layer, MLAAttention):
                    layer.impl.topk_indices_buffer = layer.impl.topk_indices_buffer.to(
                        META
                    )
        yield config, model, draft


def counts(layers):
    return [Counter(launch.kernel for launch in layer) for layer in layers]


@pytest.mark.parametrize("glm_5", [(8, 0), (6, 5), (3, 2)], indirect=True, ids=str)
def test_fused_layer_launches_expected_kernels_without_host_reads(glm_5):
    config, model, draft = glm_5
    once = "score", "select_absorb", "attend", "merge", *MOE_KERNELS
    others = Counter([*once, "add_norm", "add_norm"])
    few, many = others + Counter(gemm_8_Q8_0=6), others + Counter(gemm_32_Q8_0=7)
    assert few.total() == 15
    assert counts(step(config, model, 1, 1))[1:] == [few] * 2
    assert counts(step(config, model, 8, 3))[-1] == many
    assert counts(step(config, model, 96, 1))[-1] == many
    beyond = counts(step(config, model, 129, 1))[-1]
    assert (beyond["grouped"], beyond["attend_whole"]) == (2, 1)
    assert beyond["unpack"] and not beyond["tiled_matmul"]
    hidden = torch.empty(2, make_glm5.HIDDEN, dtype=torch.bfloat16, device=META)
    (launches,) = counts(step(config, draft, 2, 1, hidden_states=hidden))
    assert launches == few + Counter(lookup_rows=1)
    draft.model.set_skip_topk(True)  # as MTP's later steps may
    (later,) = counts(step(config, draft, 2, 1, hidden_states=hidden))
    absorb = Counter(gemm_8_Q8_0=1)  # without a top-k beside it, a plain GEMM
    assert later == launches - Counter(score=1, select_absorb=1) + absorb


def test_one_token_spreads_attention_and_experts_over_128_sms(glm_5):
    config, model, _ = glm_5
    blocks = {each.kernel: each.grid[0] for each in step(config, model, 1, 1)[-1]}
    kernels = "attend", "merge", "moe_gemm_Q4_K", "moe_gemm_Q5_K"
    assert [blocks[kernel] for kernel in kernels] == [128] * 4


def test_piecewise_graph_takes_unfused_attention_and_fused_moe(glm_5):
    config, model, draft = glm_5
    piecewise = partial(step, config, mode=CUDAGraphMode.PIECEWISE)
    expected = {
        "add_norm": 5,  # four of which only quantize their input
        "gemm_8_Q8_0": 6,
        "matvec": 2,  # attn_k_b and attn_v_b
        **dict.fromkeys(MOE_KERNELS, 1),
        "transform_keys": 1,
        "score_keys": 1,
        "store_rows": 1,
        "attend": 1,
        "merge_splits": 1,
    }
    assert counts(piecewise(model, 1, 1))[1:] == [expected] * 2
    # A compiled model calls the indexer even where MTP reuses a top-k.
    draft.model.set_skip_topk(True)
    hidden = torch.empty(2, make_glm5.HIDDEN, dtype=torch.bfloat16, device=META)
    with mock.patch.object(
        LatentAttention,
        "select_tokens",
        lambda self, *inputs: self.indexer(*inputs, self.indexer_rope_emb),
    ):
        (launches,) = counts(piecewise(draft, 2, 1, hidden_states=hidden))
    assert launches["gemm_8_Q8_0"] == 6 and "score_keys" not in launches

    # The same run does notice a kernel's launcher that reads a length.
    with (
        mock.patch.object(ops, "select", lambda *a: a[3].lengths.max().item()),
        pytest.raises(RuntimeError, match="meta tensors"),
    ):
        piecewise(model, 1, 1)


def test_the_warm_up_of_a_piecewise_graph_runs_what_that_captures(glm_5, monkeypatch):
    config, model, _ = glm_5
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.prefill_cudagraph_capture_token_sizes = [1]
    assert counts(step(config, model, 1, 1))[-1]["merge"]
    monkeypatch.setattr(
        TokenContextBuilder, "build_for_cudagraph_capture", lambda s, b: s.build(0, b)
    )
    assert not counts(step(config, model, 1, 1))[-1]["merge"]
    config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    assert counts(step(config, model, 1, 1))[-1]["merge"]


def test_a_rank_falls_back_when_another_does(glm_5, monkeypatch):
    config, model, _ = glm_5
    monkeypatch.setattr(STATUS, "disabled", {})
    monkeypatch.setattr(self_check, "_served_by", {})  # by the tests before this one

    def after_others(failed, tokens):
        others = torch.tensor(failed)
        with mock.patch(
            "torch.distributed.all_reduce", lambda x, group: x.add_(others)
        ):
            gguf_kernel_check._fall_back_together()
        return counts(step(config, model, tokens, 1))[-1]

    launches = after_others([0, 0, 0, 1, 0], 1)
    assert launches["gemm_8_Q8_0"] == 6 and not launches["merge"]
    layer_records = [r for r in STATUS.get_records() if r.operator == "decoder_layer"]
    reason = "another rank failed its self-test"
    assert (
        BackendRecord("decoder_layer", "unfused", reason, True, "decode")
        in layer_records
    )
    assert {record.backend for record in layer_records} == {"unfused"}
    launches = after_others([0, 0, 3, 1, 0], 129)
    assert launches["grouped"] and not launches["attend_whole"]
    launches = after_others([0, 1, 3, 1, 0], 129)
    assert launches["tiled_matmul"] and not launches["grouped"]


def test_a_captured_batch_follows_later_ones(configure):
    """A graph keeps the tensors that it was captured with."""
    builder = TokenContextBuilder(mock.Mock(), [], configure(path_of("glm5")), "cpu")
    table = torch.zeros(3, 16).int()
    batch = batch_of([0, 2, 4, 6], [2, 2, 2], table)
    captured = builder.build_for_cudagraph_capture(batch)
    assert captured.context.max_length == 256
    builder.build(0, batch_of([0, 2, 4], [200, 7], table[:2]))
    assert captured.context.lengths.tolist() == [199, 200, 6, 7, 0, 0]
    batch.seq_lens[:] = torch.tensor([256, 90, 0])
    batch.query_start_loc[3] = 4
    builder.update_draft_decode_metadata(captured)
    assert captured.context.lengths.tolist() == [255, 256, 89, 90, 0, 0]
    assert captured.context.requests[:4].tolist() == [0, 0, 1, 1]


def packed(name, *shape):
    return pack(reference.random_blocks(BY_NAME[name], *shape), BY_NAME[name]).data


def test_opcheck_of_the_packed_ops():
    from vllm.v1.worker.cpu import dense_layers  # noqa: F401

    by_head = torch.ops.vllm.gguf_matmul_by_head.default
    x, ids = torch.randn(3, 64), torch.tensor([[0, 1], [1, -1], [0, 1]])
    q8, q4 = packed("Q8_0", 20, 64), packed("Q4_0", 5, 64)
    experts = [packed("Q8_0", 2, *shape) for shape in ((32, 64), (32, 64), (64, 32))]
    for op, *arguments in (
        (custom_ops.matmul, x, [q8, q4], [8, 2], [20, 5]),
        (custom_ops.lookup, ids[:, 0], q8, 8, [20, 64], torch.bfloat16),
        (custom_ops.moe, x, ids, torch.rand(3, 2), experts, [8] * 3, 32),
        (by_head, torch.randn(3, 2, 96)[..., :64], experts[0], 8, 32),
        (torch.ops.vllm.cpu_dense_matmul.default, x, q8, 8, 20, torch.float16),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("transforms", [False, True])
def test_opcheck_of_the_indexer(configure, transforms):
    config = configure(path_of("glm5"))
    with set_current_vllm_config(config):
        cache = GenericIndexerCache(32, torch.float32, "keys", config.cache_config)
    cache.kv_cache = torch.zeros(1, 16, 32)
    builder = TokenContextBuilder(mock.Mock(), [], config, "cpu")
    metadata = builder.build(0, batch_of([0, 9], [9], torch.zeros(1, 1).int()))
    arguments = [torch.randn(9, *shape) for shape in ((2, 32), (32,), (2,))]
    arguments += [torch.zeros(9, 4).int(), _encode_layer_name("keys")]
    if transforms:
        arguments += [
            torch.arange(9),
            torch.randn(9, 8),
            torch.rand(32),
            torch.rand(32),
        ]
    with set_forward_context({"keys": metadata}, config):
        results = torch.library.opcheck(torch.ops.vllm.generic_indexer, arguments)
    assert set(results.values()) == {"SUCCESS"} and cache.kv_cache.any()


def test_the_start_up_check_covers_each_packed_layer(configure, monkeypatch):
    self_check.check.cache_clear()
    seen, compare = [], self_check.compare
    monkeypatch.setattr(
        self_check, "compare", lambda *a: (seen.append(a[0]), compare(*a))
    )
    config = configure(path_of("glm5"))
    with rank_model(config, 0, "meta") as model:
        check_kernels(model, torch.bfloat16, torch.device("cpu"))
    for assignment in config.quant_config.plan.assignments.values():
        if assignment.storage == "packed":
            tensor = assignment.tensors[-1]
            assert any(
                f"{tensor.type_name} " in what and f"x{tensor.shape[-1]}," in what
                for what in seen
            )
    assert {what.split()[0] for what in seen} == {
        "matmul",
        "matmul_by_head",
        "lookup",
        "moe",
    }


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_attention_and_the_indexer_hand_the_check_their_shapes(
    configure, monkeypatch, cache
):
    config = configure(path_of("glm5"), kv_cache_dtype=cache)
    with rank_model(config, 0, "cpu") as model:
        attention = model.model.layers[0].self_attn
        impl, indexer = attention.mla_attn.impl, attention.indexer
        spies = {}
        for name, module in (("attend", attend), ("select", select)):
            spies[name] = mock.Mock(wraps=getattr(module, name))
            monkeypatch.setattr(module, name, spies[name])
        trials = mock.Mock(wraps=self_check.trials)
        monkeypatch.setattr(self_check, "trials", trials)
        self_check.check.cache_clear()
        check_kernels(model, torch.bfloat16, torch.device("cpu"))
        impl._check_kernels(impl.topk_indices_buffer)
        indexer._check_kernels(config, config.model_config.hf_config)
    q, _, rows, *_ = spies["attend"].call_args.args
    assert q.shape[1:] == (8, 512) and rows.shape[2] == (656 if cache == "fp8" else 576)
    assert spies["select"].call_args.args[0].shape[1:] == (32, 128)
    # An operation that is declared for GPUs, but that no layer has checked, shows here.
    uses = all_uses(replace(GLM_5_RANK, fp8_cache=cache == "fp8"))
    declared = {use.operation.name for use in uses if use.operation.kernels.triton}
    assert {call.args[0].name for call in trials.call_args_list} == declared
