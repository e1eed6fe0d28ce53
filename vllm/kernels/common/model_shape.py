# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""GLM-5's sizes, which the tests, compile checks, benchmarks and tools read here."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ModelShape:
    """A model with sparse latent attention and experts, or one rank's share of it."""

    layers: int
    dense_layers: int
    """The first layers, which have an MLP in place of experts."""
    hidden: int
    vocabulary: int
    max_length: int

    heads: int
    q_lora: int
    latent: int
    nope: int
    """The columns of a head's query that RoPE does not turn."""
    rope: int
    value: int

    index_heads: int
    index_width: int
    top_k: int
    """The positions that the indexer selects for a token."""

    mlp_width: int
    experts: int
    expert_width: int
    routes: int
    """The experts that a token uses, besides the shared one."""

    # Quantization types, by name.
    dense: str
    embedding: str
    inward: str
    """Of the experts' gate and up projections."""
    outward: str
    """Of their down projection."""

    block_size: int = 64
    """Tokens in a block of the cache: vLLM's default on CUDA."""
    fp8_cache: bool = False
    context_ranks: int = 1
    """Those that divide the cache."""

    @property
    def expert_layers(self) -> int:
        return self.layers - self.dense_layers

    def on_a_rank(self, ranks: int) -> "ModelShape":
        """What each rank holds under tensor parallelism."""
        return replace(
            self,
            vocabulary=self.vocabulary // ranks,
            heads=self.heads // ranks,
            mlp_width=self.mlp_width // ranks,
            expert_width=self.expert_width // ranks,
        )


# The types are those of most tensors in Unsloth's UD-Q4_K_XL.
GLM_5 = ModelShape(
    layers=78,
    dense_layers=3,
    hidden=6144,
    vocabulary=154_880,
    max_length=202_752,
    heads=64,
    q_lora=2048,
    latent=512,
    nope=192,
    rope=64,
    value=256,
    index_heads=32,
    index_width=128,
    top_k=2048,
    mlp_width=12_288,
    experts=256,
    expert_width=2048,
    routes=8,
    dense="Q8_0",
    embedding="Q8_0",
    inward="Q4_K",
    outward="Q5_K",
)
GLM_5_RANK = GLM_5.on_a_rank(8)
