# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A small GLM-5 in transformers, and one prefill of it in vLLM, with no engine around.

Without a GPU, the Triton kernels run in their interpreter.
"""

import contextlib
import tempfile

import pytest
import torch
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The prompt is longer than the top-k, so a wrong selection changes the logits.
PROMPT, TOP_K, BLOCK = list(range(3, 123, 5)), 8, 16
LAYERS = 2


def reference_model(**changes):
    """Its layers are all dense, since upstream's experts need a GPU."""
    config = GlmMoeDsaConfig(
        architectures=["GlmMoeDsaForCausalLM"],
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=LAYERS,
        first_k_dense_replace=LAYERS,
        mlp_layer_types=["dense"] * LAYERS,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=32,
        kv_lora_rank=64,
        qk_nope_head_dim=32,
        qk_rope_head_dim=16,
        v_head_dim=32,
        index_n_heads=32,
        index_head_dim=32,
        index_topk=TOP_K,
        indexer_rope_interleave=True,
        rms_norm_eps=1e-6,
        max_position_embeddings=256,
        initializer_range=0.15,
        **changes,
    )
    torch.manual_seed(0)
    return GlmMoeDsaForCausalLM(config).eval()


@torch.no_grad()
def expected_logits(model):
    return model(torch.tensor([PROMPT])).logits[0]


@contextlib.contextmanager
def _any_device():
    """Without a GPU vLLM has no platform, so this gives it the least that it needs."""

    def backend(*args, **kwargs):
        return AttentionBackendEnum["TRITON_MLA_SPARSE"].get_path()

    with pytest.MonkeyPatch.context() as patch:
        if not current_platform.device_type:
            patch.setattr(type(current_platform), "device_type", "cpu")
            patch.setattr(current_platform, "get_attn_backend_cls", backend)
        yield


@contextlib.contextmanager
def one_worker(model, **options):
    """Yields vLLM's config for `model`, with the process groups of a single rank."""
    with _any_device(), tempfile.TemporaryDirectory() as folder:
        config = EngineArgs(
            model=str(model),
            dtype="float32",
            max_model_len=64,
            max_num_batched_tokens=64,
            max_num_seqs=1,
            block_size=BLOCK,
            enforce_eager=True,
            skip_tokenizer_init=True,
            compilation_config={"custom_ops": ["none"]},
            **options,
        ).create_engine_config()
        with set_current_vllm_config(config):
            store = f"file://{folder}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            try:
                distributed.initialize_model_parallel()
                yield config
            finally:
                distributed.destroy_model_parallel()
                distributed.destroy_distributed_environment()


def load(config):
    config.compilation_config.static_forward_context.clear()
    return get_model(vllm_config=config)


@torch.no_grad()
def prefill(model, config, intermediate_tensors=None):
    """The hidden states of the prompt, or what a pipeline stage sends on."""
    count, blocks = len(PROMPT), -(-len(PROMPT) // BLOCK)
    positions = torch.arange(count, device=DEVICE)
    starts = torch.tensor([0, count], dtype=torch.int32)
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(DEVICE),
        query_start_loc_cpu=starts,
        seq_lens=starts[1:].to(DEVICE),
        num_reqs=1,
        num_actual_tokens=count,
        max_query_len=count,
        max_seq_len=count,
        block_table_tensor=positions[None, :blocks].int(),
        slot_mapping=positions,
    )
    metadata = {}
    for name, layer in config.compilation_config.static_forward_context.items():
        spec = layer.get_kv_cache_config(config).spec
        shape = (blocks, 1, BLOCK, spec.head_size)
        layer.bind_kv_cache(torch.zeros(shape, dtype=spec.dtype, device=DEVICE))
        builder = layer.get_attn_backend().get_builder_cls()
        metadata[name] = builder(spec, [name], config, positions.device).build(
            0, common
        )
    slots = dict.fromkeys(metadata, positions)
    with set_forward_context(metadata, config, slot_mapping=slots):
        ids = torch.tensor(PROMPT, device=DEVICE)
        return model(ids, positions, intermediate_tensors)


def assert_logits(model, hidden_states, expected):
    with torch.no_grad():
        logits = model.compute_logits(hidden_states).cpu()
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
