# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused blocks' launch configurations at true shapes. No kernel runs."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.kernels.layer_stack import get_moe_shape
from vllm.kernels.common import cuda_library, tuning
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.fused.moe import Mlp, MoeWeights, Router, fused_moe
from vllm.kernels.gguf import cuda
from vllm.kernels.gguf.cuda_partition import MAX_SHARED_BYTES
from vllm.kernels.gguf.cuda_structs import STREAM_BARRIER_BYTES
from vllm.kernels.gguf.samples import RandomWeight, Shape

META = torch.device("meta")
MIN_BYTES_IN_FLIGHT = 32 << 10
# q_a, q_b, o_proj and the LM head of one of GLM-5's eight ranks.
DENSE_SHAPES = [(2624, 6144), (2048, 2048), (6144, 2048), (19360, 6144)]


def make_weight(shape, *stack):
    return RandomWeight(shape, META, *stack).packed


def make_moe_weights(model):
    shape = get_moe_shape(model)
    gate = torch.empty(model.experts, model.hidden, dtype=torch.bfloat16, device=META)
    return MoeWeights(
        Router(gate, None, shape.routing),
        Mlp(*(make_weight(each, model.experts) for each in shape.routed)),
        Mlp(*map(make_weight, shape.shared)),
    )


def record_gemm_launches(run, num_sms, settings):
    """Returns (name, params, num_blocks, num_threads, shared_bytes), and the cases."""
    with (
        mock.patch.object(tuning, "multiprocessors", lambda device: num_sms),
        mock.patch.object(cuda_library, "launch") as launch,
        tuning.trying(settings) as cases,
    ):
        run()
    launches = [(*call.args[:4], call.args[5]) for call in launch.call_args_list]
    return [launch for launch in launches if "gemm" in launch[0]], cases


def make_input(num_tokens, num_columns):
    return torch.empty(num_tokens, num_columns, dtype=torch.bfloat16, device=META)


@pytest.mark.parametrize("num_sms", [132, 188])
@pytest.mark.parametrize("num_tokens", [1, 3, 32, 128])
def test_large_gemms_keep_32_kb_in_flight_per_block(num_sms, num_tokens):
    def run():
        fused_moe(make_input(num_tokens, 6144), make_moe_weights(GLM_5_RANK))
        for rows, columns in DENSE_SHAPES:
            weight = make_weight(Shape.of("Q8_0", rows, columns))
            x, output = make_input(num_tokens, columns), make_input(num_tokens, rows)
            cuda.matmul(x, [weight], output)

    launches, _ = record_gemm_launches(run, num_sms, {})
    del launches[2]  # the shared expert's down, which is in flight whole
    assert len(launches) == 3 + len(DENSE_SHAPES)
    for name, _, num_blocks, _, shared_bytes in launches:
        assert shared_bytes - STREAM_BARRIER_BYTES >= MIN_BYTES_IN_FLIGHT, name
        assert num_blocks >= num_sms // 2, name


@pytest.mark.parametrize("width", [256, 2048])
@pytest.mark.parametrize("format", ["Q2_K", "Q6_K", "Q8_0", "BF16"])
@pytest.mark.parametrize("num_tokens", [1, 7, 17, cuda_library.MAX_DECODE_TOKENS])
def test_every_tuner_option_fits_sm_120(width, format, num_tokens):
    formats = dict.fromkeys(("dense", "inward", "outward"), format)
    weights = make_moe_weights(replace(GLM_5_RANK, expert_width=width, **formats))

    def run():
        fused_moe(make_input(num_tokens, 6144), weights)

    _, cases = record_gemm_launches(run, 188, {})
    all_settings = [
        {case: option} for case, options in cases.items() for option in options
    ]
    launches = (record_gemm_launches(run, 188, each)[0] for each in all_settings)
    for name, params, _, num_threads, shared_bytes in itertools.chain(*launches):
        assert getattr(params, "input", params).ring_bytes > 0, name
        assert shared_bytes <= MAX_SHARED_BYTES, name
        assert num_threads <= (384 if name.startswith("gemm_32") else 512), name
