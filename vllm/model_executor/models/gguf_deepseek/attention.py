# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The weights of latent attention, and the steps that lead up to its core.

A head's query and key have a part that RoPE turns and a part, "nope", that it does
not. All heads share one latent and one RoPE key for each token, and only those two are
cached. The core's `kv_b_proj` relates the latent to each head's key and value.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization.gguf.config import plan_in
from vllm.model_executor.layers.quantization.gguf.heads import PackedHeads
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.model_executor.models.deepseek_v2 import yarn_get_mscale
from vllm.model_executor.models.gguf_deepseek.cores import (
    AbsorbedCore,
    HybridCore,
    UpstreamCore,
    has_absorbed_core,
    has_hybrid_core,
)
from vllm.model_executor.models.gguf_deepseek.indexer import DividedIndexer
from vllm.model_executor.models.utils import (
    compute_skip_topk_layers,
    extract_layer_index,
)
from vllm.transformers_utils.gguf.planning.sharding import padded_heads


def _rope_and_scale(config: Any) -> tuple[dict[str, Any], float]:
    """The parameters for `get_rope`, and the factor on attention's scores."""
    rope = dict(config.rope_parameters)
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default":
        return rope, scale
    if rope.get("attention_factor") == 1.0:  # YaRN's frequencies, without its gain
        return rope | {"rope_type": "deepseek_llama_scaling"}, scale
    gain = yarn_get_mscale(rope["factor"], float(rope.get("mscale_all_dim", 0)))
    return rope | {"rope_type": "deepseek_yarn"}, scale * gain**2


class LatentAttention(nn.Module):
    """It has no `forward`: `DecoderLayer` calls the steps, and may fuse them."""

    # With a query rank, a model has the first two. Without one, the next two.
    fused_qkv_a_proj: nn.Module
    q_b_proj: nn.Module
    kv_a_proj_with_mqa: nn.Module
    q_proj: nn.Module
    o_proj: nn.Module

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        prefix: str,
        selected: torch.Tensor | None,
        index_group_builder: Any,
    ) -> None:
        """`selected` is the top-k buffer that all layers share, in a sparse model."""
        super().__init__()
        ranks = get_tensor_model_parallel_world_size()
        self.heads = padded_heads(config.num_attention_heads, ranks) // ranks
        """As many on every rank. Spare ones have zero weights, and add nothing."""
        self.q_rank: int | None = config.q_lora_rank
        self.latent: int = config.kv_lora_rank
        self.nope: int = config.qk_nope_head_dim
        self.rope: int = config.qk_rope_head_dim
        is_absorbed = has_absorbed_core(vllm_config, config, self.heads)
        self._add_projections(vllm_config, config, prefix, is_absorbed)

        rope, scale = _rope_and_scale(config)
        turning = {"max_position": config.max_position_embeddings}
        turning["rope_parameters"] = rope
        self.rotary_emb = get_rope(self.rope, is_neox_style=False, **turning)

        self.indexer: DividedIndexer | None = None
        reuses_top_k = extract_layer_index(prefix) in compute_skip_topk_layers(config)
        if selected is not None and not reuses_top_k:
            is_neox = not getattr(config, "indexer_rope_interleave", False)
            self.indexer_rope_emb = get_rope(
                self.rope, is_neox_style=is_neox, **turning
            )
            self.indexer = DividedIndexer(
                vllm_config,
                config,
                hidden_size=config.hidden_size,
                q_lora_rank=config.q_lora_rank,
                quant_config=vllm_config.quant_config,
                cache_config=vllm_config.cache_config,
                topk_indices_buffer=selected,
                prefix=f"{prefix}.indexer",
            )

        make_core: Callable[..., Any] = AbsorbedCore if is_absorbed else UpstreamCore
        if not is_absorbed and has_hybrid_core(vllm_config, config):
            kv_b = plan_in(vllm_config).require(f"{prefix}.kv_b_proj.weight")
            make_core = partial(HybridCore, PackedHeads(kv_b, config))
        self.mla_attn = make_core(
            num_heads=self.heads,
            scale=scale,
            qk_nope_head_dim=self.nope,
            qk_rope_head_dim=self.rope,
            v_head_dim=config.v_head_dim,
            q_lora_rank=self.q_rank,
            kv_lora_rank=self.latent,
            kv_b_proj=self.kv_b_proj,
            cache_config=vllm_config.cache_config,
            quant_config=vllm_config.quant_config,
            prefix=f"{prefix}.attn",
            use_sparse=selected is not None,
            indexer=self.indexer,
            topk_indices_buffer=selected,
            index_group_builder=index_group_builder,
        )

    def _add_projections(
        self, vllm_config: VllmConfig, config: Any, prefix: str, is_absorbed: bool
    ) -> None:
        def add(name: str, kind: type, inputs: int, outputs: Any, **more: Any) -> None:
            more |= {"quant_config": vllm_config.quant_config, "bias": False}
            # Upstream's backends take kv_b_proj's result as the first of a pair.
            more |= {"prefix": f"{prefix}.{name}", "return_bias": name == "kv_b_proj"}
            self.add_module(name, kind(inputs, outputs, **more))

        hidden = config.hidden_size
        heads = self.heads * get_tensor_model_parallel_world_size()
        queries, cached = heads * (self.nope + self.rope), self.latent + self.rope
        if self.q_rank:
            both = [self.q_rank, cached]
            merged = MergedColumnParallelLinear
            add("fused_qkv_a_proj", merged, hidden, both, disable_tp=True)
            self.q_a_layernorm = RMSNorm(self.q_rank, eps=config.rms_norm_eps)
            add("q_b_proj", ColumnParallelLinear, self.q_rank, queries)
        else:
            add("kv_a_proj_with_mqa", ReplicatedLinear, hidden, cached)
            add("q_proj", ColumnParallelLinear, hidden, queries)
        self.kv_a_layernorm = RMSNorm(self.latent, eps=config.rms_norm_eps)
        if is_absorbed:
            plan, target = plan_in(vllm_config), f"{prefix}.kv_b_proj.weight"
            self.kv_b_proj = PackedHeads(plan.require(target), config)
        else:
            expanded = heads * (self.nope + config.v_head_dim)
            add("kv_b_proj", ColumnParallelLinear, self.latent, expanded)
        add("o_proj", RowParallelLinear, heads * config.v_head_dim, hidden)

    def compress(
        self, x: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The down projections and their norms, from x [tokens, hidden].

        Returns what the queries are made from, the latent [tokens, latent], and the
        key [tokens, 1, rope] before RoPE. A model without a query rank keeps x.
        """
        if self.q_rank:
            widths = [self.q_rank, self.latent, self.rope]
            q_input, latent, k_rope = self.fused_qkv_a_proj(x).split(widths, dim=1)
            q_input = self.q_a_layernorm(q_input)
        else:
            q_input, widths = x, [self.latent, self.rope]
            latent, k_rope = self.kv_a_proj_with_mqa(x).split(widths, dim=1)
        return q_input, self.kv_a_layernorm(latent), k_rope[:, None]

    def expand_queries(
        self, q_input: torch.Tensor, scales: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """[tokens, heads, nope] and [tokens, heads, rope], times each token's scale."""
        q = self.q_b_proj(q_input) if self.q_rank else self.q_proj(q_input)
        q = q.view(-1, self.heads, self.nope + self.rope)
        if scales is not None:
            q *= scales
        return q[..., : self.nope], q[..., self.nope :]

    def select_tokens(
        self, x: torch.Tensor, q_input: torch.Tensor, positions: torch.Tensor
    ) -> None:
        """Writes each token's top-k, unless this layer reuses the last one's."""
        if self.indexer is not None and not self.mla_attn.skip_topk:
            self.indexer(x, q_input, positions, self.indexer_rope_emb)
