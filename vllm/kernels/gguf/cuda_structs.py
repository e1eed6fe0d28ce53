# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The parameters and constants of the GEMM and MoE kernels, as csrc/cuda declares them.

The headers there explain each field. One that is left out is zero or null.
"""

from ctypes import c_float, c_int, c_void_p

from vllm.kernels.common.cuda_library import alike, struct
from vllm.kernels.common.native import Array, Packed

CHUNK = 32
TILE_TOKENS = 8
STEP_CHUNKS = 8
Q8_TILE_BYTES = 3072
UNPACKED = -1
MAX_GEMM_PARTS = 4
MAX_GEMM_WARPS, MAX_STAGES = 16, 8
STREAM_BARRIER_BYTES = 8 * MAX_GEMM_WARPS * MAX_STAGES
MAX_PREFETCH_RANGES = 8
MAX_EXPERTS = 512
TILE_ROUTES = 192
ACTIVATION_TYPES = ("silu", "gelu", "gelu_tanh")
SCORING_FUNCTIONS = ("softmax", "sigmoid", "sqrtsoftplus")


PrefetchRanges = struct(
    "PrefetchRanges",
    data=c_void_p * MAX_PREFETCH_RANGES,
    bytes=c_int * MAX_PREFETCH_RANGES,
)
Activations = struct(
    "Activations",
    quantized=c_void_p,
    unquantized=Array,
    **alike(c_int, "num_chunks num_tiles chunks_per_head"),
)
NormParams = struct(
    "NormParams",
    **alike(Array, "x residual residual_output"),
    weight=c_void_p,
    output=Activations,
    **alike(c_float, "eps residual_scale"),
    **alike(c_int, "blocks_per_token num_counters"),
    counters=c_void_p,
    prefetch=PrefetchRanges,
)
Rope = struct("Rope", positions=c_void_p, cos_sin=Array, interleaved=c_int)
_STORE = {
    "cache": Array,
    "slots": c_void_p,
    "rope": Rope,
    "eps": c_float,
    "tokens": c_int,
}
LatentStore = struct("LatentStore", given=Array, gain=Array, **_STORE)
KeyStore = struct("KeyStore", given=Array, gain=c_void_p, bias=c_void_p, **_STORE)
GatedActivation = struct(
    "GatedActivation",
    **alike(c_void_p, "gate up"),
    output=Activations,
    **alike(c_int, "num_rows num_splits type"),
    limit=c_float,
    num_blocks=c_int,
)
GemmPart = struct(
    "GemmPart",
    weight=Packed,
    output=Array,
    next_input=Activations,
    norm_weight=c_void_p,
    scale=c_float,
    **alike(c_int, "num_blocks panels_per_block warps_per_panel"),
    **alike(c_int, "num_splits min_seq_len"),
)
GemmInput = struct(
    "GemmInput",
    x=Activations,
    **alike(c_int, "num_tokens ring_bytes num_prefetch_steps"),
    eps=c_float,
    is_float16=c_int,
)
GemmParams = struct(
    "GemmParams",
    input=GemmInput,
    **alike(c_int, "launches_dependents_early num_store_blocks num_seq_lens"),
    seq_lens=c_void_p,
    parts=GemmPart * MAX_GEMM_PARTS,
    activation=GatedActivation,
    latent_store=LatentStore,
    key_store=KeyStore,
    prefetch=PrefetchRanges,
)
MoeGroups = struct(
    "MoeGroups", **alike(c_void_p, "experts entries route_scales"), max_groups=c_int
)
MoeTopk = struct(
    "MoeTopk",
    logits=Array,
    **alike(c_void_p, "bias expert_map is_padding"),
    **alike(c_int, "num_experts num_splits top_k num_groups topk_groups"),
    **alike(c_int, "scoring_function renormalize"),
    scale=c_float,
)
MoeRouteParams = struct(
    "MoeRouteParams",
    topk=MoeTopk,
    groups=MoeGroups,
    **alike(c_void_p, "topk_ids topk_weights num_arrivals"),
    **alike(c_int, "num_tokens num_local_experts num_topk_blocks"),
    activation=GatedActivation,
)
MoeGemmParams = struct(
    "MoeGemmParams",
    x=Activations,
    groups=MoeGroups,
    **alike(c_int, "num_weights num_slices ring_bytes"),
    **alike(c_int, "items_per_block blocks_per_group group_stride"),
    partials=c_void_p * 2,
    weights=Packed * 2,
    output=Array,
    addend=c_void_p,
    top_k=c_int,
    prefetch=PrefetchRanges,
)
Unpack = struct("Unpack", weight=Packed, out=Array, first_panel=c_int)
Grouped = struct(
    "Grouped",
    weights=Packed * 2,
    **alike(Array, "x out"),
    **alike(c_void_p, "order starts scales"),
    **alike(c_int, "top_k tiles rounds"),
)
