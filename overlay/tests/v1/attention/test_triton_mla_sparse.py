# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""TRITON_MLA_SPARSE: where it ranks, and what it computes over a paged cache."""

import importlib
import sys
from typing import Any
from unittest import mock

import pytest
import torch

from vllm.config import DeviceConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MLAAttentionSpec

pytestmark = pytest.mark.skip_global_cleanup

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, LATENT, ROPE, BLOCK, TOP_K = 8, 512, 64, 16, 72
# Each request's length, and how many of its tokens are new: a decode, a chunk of a
# prefill and a whole prefill.
LENGTHS, NEW = [53, 79, 5], [1, 9, 5]


@pytest.fixture(scope="module")
def cuda_platform():
    """The module imports an extension that needs the driver. Ranking does not."""
    name = "vllm._C_stable_libtorch"
    if DEVICE == "cpu":
        sys.modules[name] = mock.MagicMock()
    yield importlib.import_module("vllm.platforms.cuda")
    if DEVICE == "cpu":
        del sys.modules[name]


@pytest.mark.parametrize("major", [8, 9, 10, 12])
def test_it_ranks_last_on_every_gpu(cuda_platform, major):
    capability = DeviceCapability(major, 0)
    last = cuda_platform._get_backend_priorities(True, capability, HEADS)[-1]
    assert last.name == "TRITON_MLA_SPARSE"
    backend = last.get_class()
    assert backend.is_sparse() and backend.supports_compute_capability(capability)


def metadata_of(backend, table, slots, dtype):
    spec = MLAAttentionSpec(
        block_size=BLOCK, num_kv_heads=1, head_size=LATENT + ROPE, dtype=dtype
    )
    config = VllmConfig(device_config=DeviceConfig(DEVICE))
    builder = backend.get_builder_cls()(spec, ["layer"], config, torch.device(DEVICE))
    starts = torch.tensor([0, *NEW]).cumsum(0).int()
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(DEVICE),
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor(LENGTHS, dtype=torch.int32, device=DEVICE),
        num_reqs=len(LENGTHS),
        num_actual_tokens=sum(NEW),
        max_query_len=max(NEW),
        max_seq_len=max(LENGTHS),
        block_table_tensor=table.int().to(DEVICE),
        slot_mapping=slots.to(DEVICE),
    )
    return builder.build(0, common)


@pytest.mark.parametrize(
    "dtype, error",
    [
        (torch.float32, 1e-5),
        # Triton's interpreter has no bfloat16 arithmetic.
        (torch.float16, 2**-10) if DEVICE == "cpu" else (torch.bfloat16, 2**-7),
    ],
)
def test_a_mixed_batch_attends_to_the_selected_tokens(monkeypatch, dtype, error):
    monkeypatch.setattr(current_platform, "device_type", DEVICE)
    backend = AttentionBackendEnum["TRITON_MLA_SPARSE"].get_class()
    # Only the kernels run on a GPU here. The rest would need a whole model's config.
    monkeypatch.setattr(current_platform, "is_cuda", lambda: False)
    torch.manual_seed(0)
    table = torch.randperm(15).view(3, 5)
    all_slots = (table[..., None] * BLOCK + torch.arange(BLOCK)).flatten(1)
    rows = torch.randn(*all_slots.shape, LATENT + ROPE).to(dtype)
    tokens = [
        (request, position)
        for request, (length, new) in enumerate(zip(LENGTHS, NEW, strict=True))
        for position in range(length - new, length)
    ]
    selected = torch.full((len(tokens), TOP_K), -1, dtype=torch.int32)
    for row, (_, position) in zip(selected, tokens, strict=True):
        chosen = torch.randperm(position + 1)[:TOP_K]
        row[: len(chosen)] = chosen

    scale = (LATENT + ROPE) ** -0.5
    impl: Any = backend.get_impl_cls()(
        num_heads=HEADS,
        head_size=LATENT + ROPE,
        scale=scale,
        kv_cache_dtype="auto",
        kv_lora_rank=LATENT,
        topk_indices_buffer=selected.to(DEVICE),
    )
    cache = torch.zeros(15, BLOCK, LATENT + ROPE, dtype=dtype, device=DEVICE)
    latent, rope = rows.flatten(0, 1).to(DEVICE).split([LATENT, ROPE], dim=1)
    impl.do_kv_cache_update(
        latent, rope[:, None], cache, all_slots.to(DEVICE), "auto", torch.ones(1)
    )
    slots = torch.stack([all_slots[token] for token in tokens])
    metadata = metadata_of(backend, table, slots, dtype)
    q = torch.randn(len(tokens), HEADS, LATENT + ROPE).to(dtype)
    out, _ = impl.forward_mqa(q.to(DEVICE), cache, metadata, layer=None)

    for index, (request, _) in enumerate(tokens):
        keys = rows[request, selected[index][selected[index] >= 0].long()].float()
        expected = (q[index].float() @ keys.T * scale).softmax(-1) @ keys[:, :LATENT]
        distance = (out[index].float().cpu() - expected).norm()
        assert distance <= error * expected.norm(), index
