# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which layers and steps take the fused blocks. Kernel launches are only recorded."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests import ordinary
from tests.kernels.launches import recorded
from tests.loader.batches import batch_of
from tests.loader.ranks import rank_model
from tests.loader.test_decode_path import META, RealOps, checked_as, step
from tests.models import NAMES, import_model_classes, path_of, rewrite, values_of
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.kernels.common import cuda_library
from vllm.kernels.common.backend_status import (
    STATUS,
    BackendRecord,
    BackendStatus,
    KernelGroup,
)
from vllm.kernels.fused.moe import RoutingConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.quantization.gguf import fusion, moe_block
from vllm.model_executor.layers.quantization.gguf.fusion import FusionDecision
from vllm.model_executor.layers.quantization.gguf.moe_runner import GGUFMoERunner
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.gguf_deepseek import fused, fused_attention
from vllm.transformers_utils.gguf import GGUFError
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.mla.hybrid_metadata import make_hybrid_backend
from vllm.v1.attention.backends.mla.token_context import TokenContextMetadata
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

FUSED = {("cuda_fused", "")}
FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE


@pytest.fixture(autouse=True)
def empty_status(monkeypatch):
    monkeypatch.setattr(STATUS, "_reports", set())
    monkeypatch.setattr(STATUS, "disabled", {})
    monkeypatch.setattr(cuda_library, "_max_decode_tokens", {})


@pytest.fixture
def build(configure):
    """Builds a model on the meta device, as on a GPU whose self-tests pass."""
    with contextlib.ExitStack() as stack:

        def build(path, passes=True, **options):
            config = configure(path, dtype="bfloat16", **options)
            stack.enter_context(checked_as(passes))
            model = stack.enter_context(rank_model(config, 0, "meta")).to(META)
            for module in model.modules():
                module.cpu_linear = torch.nn.functional.linear
                if isinstance(module, MLAAttention) and module.use_sparse:
                    impl = module.impl
                    impl.topk_indices_buffer = impl.topk_indices_buffer.to(META)
            return config, model

        yield build


@pytest.fixture
def calls(monkeypatch):
    """The name and the arguments of each call of a fused block."""
    log = []

    def spy_on(module, name):
        function = getattr(module, name)

        def record_call(*args, **kwargs):
            log.append(SimpleNamespace(name=name, args=args, kwargs=kwargs))
            return function(*args, **kwargs)

        monkeypatch.setattr(module, name, record_call)

    spy_on(fused_attention, "attention")
    spy_on(fused, "fused_add_norm_moe")
    spy_on(moe_block, "fused_moe")
    return log


def pop_names(calls):
    names = [call.name for call in calls]
    calls.clear()
    return names


def get_records(operator):
    records = STATUS.get_records()
    return {(r.backend, r.reason) for r in records if r.operator == operator}


def write_with_float32(tmp_path, *names):
    values = values_of("glm5")
    tensors = {f"{name}.weight": values[f"{name}.weight"] for name in names}
    return rewrite("glm5", tmp_path / "model.gguf", tensors=tensors)


@pytest.mark.parametrize("name", NAMES)
def test_fixture_every_layer_takes_both_blocks(build, calls, name):
    config, model = build(path_of(name))
    for operator in ("attention", "mlp", "moe", "decoder_layer"):
        assert get_records(operator) == FUSED
    step(config, model, requests=2, drafts=3)
    num_layers = len(model.model.layers)
    assert pop_names(calls) == ["attention", "fused_add_norm_moe"] * num_layers


def test_unsupported_attention_other_blocks_stay_fused(build, calls, tmp_path):
    config, model = build(write_with_float32(tmp_path, "blk.1.attn_output"))
    (unfused,) = get_records("attention") - FUSED
    assert unfused[0] == "unfused" and unfused[1].endswith(", in layer 1")
    assert get_records("attention") == get_records("decoder_layer") == FUSED | {unfused}
    assert get_records("moe") == FUSED
    step(config, model, requests=1, drafts=1)
    both = ["attention", "fused_add_norm_moe"]
    assert pop_names(calls) == [*both, "fused_add_norm_moe", *both]


def test_unsupported_experts_other_blocks_stay_fused(build, calls, tmp_path):
    config, model = build(write_with_float32(tmp_path, "blk.1.ffn_down_exps"))
    (unfused,) = get_records("moe") - FUSED
    assert unfused[0] == "unfused" and unfused[1].endswith(", in layer 1")
    assert get_records("attention") == FUSED
    assert get_records("decoder_layer") == FUSED | {unfused}
    step(config, model, requests=1, drafts=1)
    both = ["attention", "fused_add_norm_moe"]
    assert pop_names(calls) == [*both, "attention", *both]


def test_unsupported_shared_expert_routing_stays_fused(build, calls, tmp_path):
    config, model = build(write_with_float32(tmp_path, "blk.2.ffn_down_shexp"))
    ((backend, reason),) = get_records("moe") - FUSED
    assert backend == "cuda_fused"
    assert reason.startswith("the shared expert runs separately")
    step(config, model, requests=1, drafts=1)
    weights = calls[-1].args[1]
    assert calls[-1].name == "fused_moe" and weights.router and not weights.shared


def test_lora_enabled_status_names_layers_and_reason(build, calls):
    config, model = build(path_of("glm5"), enable_lora=True)
    assert model.model.skips_compiled is None
    unfused = {("unfused", "LoRA is enabled, in layers 0-2")}
    assert get_records("attention") == get_records("decoder_layer") == unfused
    reason = "routing runs separately, since LoRA is enabled, in layers 1-2"
    assert get_records("moe") == {("cuda_fused", reason)}
    assert not any(record.is_fallback for record in STATUS.get_records())
    step(config, model, requests=1, drafts=1)
    assert not calls


def test_failed_self_test_status_is_fallback(build):
    build(path_of("glm5"), passes=False)
    blocks = [record for record in STATUS.get_records() if record.phase == "decode"]
    assert {r.operator for r in blocks} == {"attention", "mlp", "moe", "decoder_layer"}
    assert all(r.backend == "unfused" and r.is_fallback for r in blocks)


@pytest.mark.parametrize(
    "group, disabled_operator, remaining_call",
    [
        (KernelGroup.FUSED_LAYER, "attention", "fused_add_norm_moe"),
        (KernelGroup.FUSED_MOE, "moe", "attention"),
    ],
)
def test_disabled_group_other_block_stays_fused(
    build, calls, group, disabled_operator, remaining_call
):
    config, model = build(path_of("glm5"))
    STATUS.disable(group, "a mismatch")
    for operator in (disabled_operator, "decoder_layer"):
        assert get_records(operator) == {("unfused", "a mismatch")}
    step(config, model, requests=1, drafts=1)
    assert pop_names(calls) == [remaining_call] * 3


@pytest.mark.parametrize(
    "remote, disabled_reason",
    [
        (FusionDecision(False, "cut blocks"), None),
        (FusionDecision(False, "x", True), "x"),
    ],
)
def test_decision_other_rank_unfused_this_rank_follows(remote, disabled_reason):
    def gather(gathered, local, group):
        gathered[:] = local, (remote, disabled_reason)

    group = KernelGroup.FUSED_MOE
    with (
        recorded(with_cuda=True),
        mock.patch.object(fusion, "current_platform"),
        mock.patch.object(fusion, "get_tp_group", lambda: mock.Mock(world_size=2)),
        mock.patch("torch.distributed.all_gather_object", gather),
    ):
        decision = fusion.decide_fusion(
            group, torch.bfloat16, lambda: None, lambda: True
        )
    assert decision == remote and STATUS.disabled.get(group) == disabled_reason


def test_status_equal_records_list_layer_ranges():
    status, record = BackendStatus(), BackendRecord("moe", "unfused", "why")
    for layer_index in (9, 0, 1, 2, 5, 10):
        status.report(record, layer_index=layer_index)
    assert [r.reason for r in status.get_records()] == ["why, in layers 0-2, 5, 9-10"]


def test_crossover_changed_after_build_blocks_follow(build, calls):
    config, model = build(path_of("glm5"))
    for max_tokens in (32, 200):
        for device in (META, fusion.get_device()):
            cuda_library.set_max_decode_tokens(device, max_tokens)
        step(config, model, requests=1, drafts=max_tokens)
        assert pop_names(calls) == ["attention", "fused_add_norm_moe"] * 3
        step(config, model, requests=1, drafts=max_tokens + 1)
        assert not calls


def test_compiled_step_custom_op_takes_moe_block(build, calls):
    config, model = build(path_of("glm5"))
    with mock.patch("torch.compiler.is_compiling", lambda: True):
        step(config, model, requests=2, drafts=1, mode=PIECEWISE)
    assert pop_names(calls) == ["fused_moe"] * 3


@pytest.mark.parametrize("name", ["glm52", "deepseek_v3"])
def test_memory_profiling_runs_blocks_at_crossover(build, calls, name):
    config, model = build(path_of(name))
    cuda_library.set_max_decode_tokens(fusion.get_device(), 200)
    ids = torch.zeros(300, dtype=torch.int64, device=META)
    with set_forward_context(None, config), RealOps():
        model(ids, ids)
    steps = [call.args[2] for call in calls if call.name == "attention"]
    assert {len(each.positions) for each in steps} == {200}
    assert {each.latents.context.max_length for each in steps} == {256}
    assert any(each.keys for each in steps) == (name == "glm52")
    moe_tokens = [len(call.args[0]) for call in calls if call.name == "fused_moe"]
    assert moe_tokens == [200] * len(model.model.layers)


def get_mixed_batch_modes(config, mode=CUDAGraphMode.FULL_AND_PIECEWISE):
    """The graph mode that upstream selects for a prompt beside a decode, by size."""
    config.compilation_config.prefill_cudagraph_capture_token_sizes = [8, 128, 256]
    with mock.patch("vllm.v1.worker.gpu.cudagraph_utils.current_platform"):
        manager = CudaGraphManager(config, META, mode, decode_query_lens={1: 4})
    manager._graphs_captured = True
    return [manager.dispatch(2, n, None, 0).cg_mode for n in (5, 128, 129)]


def test_mixed_batch_up_to_crossover_takes_full_graph(build):
    config, _ = build(path_of("glm5"))
    assert get_mixed_batch_modes(config) == [FULL, FULL, PIECEWISE]
    assert get_records("attention") == FUSED
    cuda_library.set_max_decode_tokens(fusion.get_device(), 64)
    assert get_mixed_batch_modes(config) == [FULL, PIECEWISE, PIECEWISE]
    STATUS.disable(KernelGroup.FUSED_LAYER, "a mismatch")
    assert get_mixed_batch_modes(config) == [PIECEWISE] * 3


def test_mixed_batch_piecewise_mode_status_says_unfused(build):
    config, _ = build(path_of("glm5"))
    assert get_mixed_batch_modes(config, PIECEWISE) == [PIECEWISE] * 3
    ((backend, reason),) = get_records("attention") - FUSED
    assert backend == "unfused" and reason.endswith("cudagraph_mode is PIECEWISE")
    assert (backend, reason) in get_records("decoder_layer")


def test_mixed_batch_layer_on_upstream_backend_stays_piecewise(build):
    config, model = build(path_of("glm5"))
    model.model.layers[0].self_attn.mla_attn.attn_backend = TritonMLABackend
    assert get_mixed_batch_modes(config) == [PIECEWISE] * 3
    (record,) = (r for r in STATUS.get_records() if r.phase == "mixed")
    assert record.reason.endswith("a layer uses the TRITON_MLA backend")


def test_hybrid_builder_beyond_crossover_returns_upstream_metadata(configure):
    class StubBuilder(AttentionMetadataBuilder):
        def __init__(self, *arguments):
            super().__init__(*arguments)

        def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
            return "upstream"

    class StubBackend(TritonMLABackend):
        get_builder_cls = staticmethod(lambda: StubBuilder)

    config, device = configure(path_of("deepseek_v3")), torch.device("cpu")
    builder = make_hybrid_backend(StubBackend).get_builder_cls()(
        None, [], config, device
    )
    table = torch.zeros(2, 16).int()
    small, large = (batch_of([0, 1, n], [9, n - 1], table) for n in (128, 129))
    assert isinstance(builder.build(0, small), TokenContextMetadata)
    assert builder.build_for_cudagraph_capture(small).is_for_full_graph
    assert builder.build(0, large) == "upstream"
    assert builder.build_for_cudagraph_capture(large) == "upstream"


@pytest.mark.parametrize(
    "name, routing, has_gate, has_shared",
    [
        ("mixtral", RoutingConfig(2, renormalize=True), False, False),
        ("granitemoe", RoutingConfig(2, renormalize=True), False, False),
        ("qwen3moe", RoutingConfig(2, renormalize=True), True, False),
        ("glm4moe", RoutingConfig(2, 1, 1, "sigmoid", True, 2.5), False, True),
    ],
)
def test_upstream_model_class_takes_moe_block(
    build, calls, tmp_path, name, routing, has_gate, has_shared
):
    import_model_classes()
    config, model = build(ordinary.quantize_experts(name, tmp_path / "model.gguf")[0])
    assert get_records("moe") == FUSED
    layer = model.model.layers[-1]
    moe = getattr(layer, "block_sparse_moe", None) or layer.mlp
    with set_forward_context({}, config), RealOps():
        moe(torch.empty(3, 128, dtype=torch.bfloat16, device=META))
    (call,) = calls
    weights, logits = call.args[1], call.kwargs["router_logits"]
    assert weights.router.config == routing and bool(weights.shared) == has_shared
    assert (weights.router.weight is not None) == (logits is None) == has_gate


def test_mla_disabled_upstream_layer_takes_moe_block(build, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    _, model = build(path_of("deepseek_v3"))
    assert type(model.model.layers[1]) is deepseek_v2.DeepseekV2DecoderLayer
    assert type(model.model.layers[1].mlp.experts) is GGUFMoERunner
    assert get_records("moe") == FUSED


def test_custom_routing_upstream_router_selects_experts(build, monkeypatch):
    options = {"use_grouped_topk": False, "custom_routing_function": mock.Mock()}
    override_moe_options(monkeypatch, options)
    _, model = build(path_of("glm5"))
    assert not model.model.layers[1].mlp.experts.block.get_max_tokens()
    reason = "routing runs separately, since the model has custom routing"
    assert get_records("moe") == {("cuda_fused", f"{reason}, in layers 1-2")}


def override_moe_options(monkeypatch, options):
    factory = deepseek_v2.FusedMoEFactory
    monkeypatch.setattr(
        deepseek_v2, "FusedMoEFactory", lambda **given: factory(**given | options)
    )


@pytest.mark.parametrize(
    "options, message",
    [
        ({"activation": "gelu"}, "the activation gelu"),
        ({"swiglu_limit": 7.0}, "swiglu_limit=7.0"),
        ({"apply_router_weight_on_input": True}, "apply_router_weight_on_input"),
    ],
)
def test_experts_unsupported_activation_is_rejected(
    build, monkeypatch, options, message
):
    override_moe_options(monkeypatch, options)
    with pytest.raises(GGUFError, match=f"do not support {message}"):
        build(path_of("glm5"))
