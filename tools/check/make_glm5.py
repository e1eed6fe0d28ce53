#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Write a GGUF file with GLM-5's true widths, for speed and memory measurements.

slice     1 dense + 3 MoE layers, 32 experts, a small vocabulary, random weights: 3 GB.
full      all 78 layers, the MTP layer and 256 experts. The header is complete and the
          weights are a hole in a sparse file, so it reads as zeros and takes no disk.
full-5.1  the same, with the types of GLM-5.1 as Thireus publishes it in Q4_K.
full-5.2  the same for GLM-5.2, in which most layers have no indexer.

The first two follow Unsloth's UD-Q4_K_XL mix of types. Needs only numpy and gguf.
"""

import argparse
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

from vllm.kernels.common.model_shape import GLM_5

HIDDEN, DENSE_WIDTH, EXPERT_WIDTH = GLM_5.hidden, GLM_5.mlp_width, GLM_5.expert_width
HEADS, Q_LORA, KV_LORA = GLM_5.heads, GLM_5.q_lora, GLM_5.latent
NOPE, ROPE, V_DIM = GLM_5.nope, GLM_5.rope, GLM_5.value
INDEX_HEADS, INDEX_DIM, INDEX_TOPK = GLM_5.index_heads, GLM_5.index_width, GLM_5.top_k
SPECIAL_TOKENS = [
    "<|endoftext|>",
    "[gMASK]",
    "<sop>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
]

Tensor = tuple[str, tuple[int, ...], Q]


@dataclass(frozen=True, eq=False)
class _Mix:
    """The types of the matrices. A role is a name without its layer and ending."""

    usual: Q
    by_role: Mapping[str, Q]
    more_bits: Mapping[str, Q] = field(default_factory=dict)
    """By role, the types in the layers that get more bits."""


_UD_Q4_K_XL = _Mix(
    usual=Q[GLM_5.dense],
    by_role={
        "token_embd": Q[GLM_5.embedding],
        "indexer.proj": Q.Q4_K,
        "ffn_gate_exps": Q[GLM_5.inward],
        "ffn_up_exps": Q[GLM_5.inward],
        "ffn_down_exps": Q[GLM_5.outward],
    },
)
_Q4_K_OF_5_1 = _Mix(
    usual=Q.Q4_K,
    by_role={
        "token_embd": Q.Q6_K,
        "output": Q.Q6_K,
        "attn_kv_a_mqa": Q.Q8_0,
        "attn_k_b": Q.Q8_0,
        "attn_output": Q.Q5_K,
        "indexer.attn_k": Q.Q8_0,
    },
    more_bits=dict.fromkeys(("ffn_down", "ffn_down_shexp", "ffn_down_exps"), Q.Q6_K),
)
# The 192 columns of attn_k_b are not whole blocks of Q4_K, so llama.cpp takes Q5_0.
_Q4_K_OF_5_2 = _Mix(usual=Q.Q4_K, by_role={"attn_k_b": Q.Q5_0})


@dataclass(frozen=True)
class Preset:
    layers: int
    dense_layers: int
    mtp_layers: int
    experts: int
    vocab: int
    has_weights: bool
    heads: int = HEADS
    dense_width: int = DENSE_WIDTH
    expert_width: int = EXPERT_WIDTH
    mix: _Mix = _UD_Q4_K_XL
    context: int = GLM_5.max_length
    rope_base: float = 1e6
    shares_top_k: bool = False
    """Only layers 0, 1, 2, 6, 10, ... and the MTP layer have an indexer."""


PRESETS = {
    "slice": Preset(
        layers=4, dense_layers=1, mtp_layers=0, experts=32, vocab=8192, has_weights=True
    ),
    "full": Preset(
        layers=GLM_5.layers,
        dense_layers=GLM_5.dense_layers,
        mtp_layers=1,
        experts=GLM_5.experts,
        vocab=GLM_5.vocabulary,
        has_weights=False,
    ),
}
PRESETS["full-5.1"] = replace(PRESETS["full"], mix=_Q4_K_OF_5_1)
PRESETS["full-5.2"] = replace(
    PRESETS["full"], mix=_Q4_K_OF_5_2, context=1 << 20, rope_base=8e6, shares_top_k=True
)


def _has_indexer(preset: Preset, layer: int) -> bool:
    is_mtp = layer >= preset.layers
    return not preset.shares_top_k or layer < 2 or layer % 4 == 2 or is_mtp


def _gets_more_bits(preset: Preset, layer: int) -> bool:
    """llama.cpp favours the first and last eighth, and every third layer between."""
    count = preset.layers + preset.mtp_layers
    is_between = count // 8 <= layer < 7 * count // 8
    return not is_between or (layer - count // 8) % 3 == 2


def layer_tensors(preset: Preset, layer: int) -> Iterator[Tensor]:
    mix, heads, width = preset.mix, preset.heads, preset.expert_width
    types = {**mix.by_role, **(mix.more_bits if _gets_more_bits(preset, layer) else {})}

    def matrix(role: str, *shape: int) -> Tensor:
        return f"{role}.weight", shape, types.get(role, mix.usual)

    yield "attn_norm.weight", (HIDDEN,), Q.F32
    yield matrix("attn_q_a", Q_LORA, HIDDEN)
    yield "attn_q_a_norm.weight", (Q_LORA,), Q.F32
    yield matrix("attn_q_b", heads * (NOPE + ROPE), Q_LORA)
    yield matrix("attn_kv_a_mqa", KV_LORA + ROPE, HIDDEN)
    yield "attn_kv_a_norm.weight", (KV_LORA,), Q.F32
    yield matrix("attn_k_b", heads, KV_LORA, NOPE)
    yield matrix("attn_v_b", heads, V_DIM, KV_LORA)
    yield matrix("attn_output", HIDDEN, heads * V_DIM)
    if _has_indexer(preset, layer):
        yield matrix("indexer.attn_q_b", INDEX_HEADS * INDEX_DIM, Q_LORA)
        yield matrix("indexer.attn_k", INDEX_DIM, HIDDEN)
        yield "indexer.k_norm.weight", (INDEX_DIM,), Q.F32
        yield "indexer.k_norm.bias", (INDEX_DIM,), Q.F32
        yield matrix("indexer.proj", INDEX_HEADS, HIDDEN)
    yield "ffn_norm.weight", (HIDDEN,), Q.F32
    suffix, width = (
        ("", preset.dense_width) if layer < preset.dense_layers else ("_shexp", width)
    )
    yield matrix(f"ffn_gate{suffix}", width, HIDDEN)
    yield matrix(f"ffn_up{suffix}", width, HIDDEN)
    yield matrix(f"ffn_down{suffix}", HIDDEN, width)
    if layer >= preset.dense_layers:
        yield "ffn_gate_inp.weight", (preset.experts, HIDDEN), Q.F32
        yield "exp_probs_b.bias", (preset.experts,), Q.F32
        yield matrix("ffn_gate_exps", preset.experts, width, HIDDEN)
        yield matrix("ffn_up_exps", preset.experts, width, HIDDEN)
        yield matrix("ffn_down_exps", preset.experts, HIDDEN, width)
    if layer >= preset.layers:
        yield matrix("nextn.eh_proj", HIDDEN, 2 * HIDDEN)
        for norm in ("enorm", "hnorm", "shared_head_norm"):
            yield f"nextn.{norm}.weight", (HIDDEN,), Q.F32


def model_tensors(preset: Preset) -> Iterator[Tensor]:
    mix, table = preset.mix, (preset.vocab, HIDDEN)
    yield "token_embd.weight", table, mix.by_role.get("token_embd", mix.usual)
    yield "output_norm.weight", (HIDDEN,), Q.F32
    yield "output.weight", table, mix.by_role.get("output", mix.usual)
    for layer in range(preset.layers + preset.mtp_layers):
        for name, shape, kind in layer_tensors(preset, layer):
            yield f"blk.{layer}.{name}", shape, kind


def byte_size(shape: tuple[int, ...], kind: Q) -> int:
    block_length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(shape) // block_length * block_bytes


def random_weights(
    rng: np.random.Generator, name: str, shape: tuple[int, ...], kind: Q
) -> np.ndarray:
    """Zero-mean weights that keep activations near unit size, drawn as blocks."""
    if name.endswith("norm.weight"):
        return np.ones(shape, np.float32)
    if name.endswith(".bias"):
        return rng.normal(0, 0.01, shape).astype(np.float32)
    std = 1.0 if name.startswith("token_embd") else shape[-1] ** -0.5
    if kind == Q.F32:
        return rng.normal(0, std, shape).astype(np.float32)

    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.integers(
        0, 256, (byte_size(shape, kind) // block_bytes, block_bytes), np.uint8
    )
    if kind == Q.Q8_0:
        np.maximum(blocks.view(np.int8), -127, out=blocks.view(np.int8))
        blocks[:, :2] = np.array([std / 74], np.float16).view(np.uint8)
        return blocks
    if kind == Q.Q5_0:  # w = d * (q - 16). Scales of both signs centre it.
        d = rng.choice([-std, std], (len(blocks), 1)) / 9.2
        blocks[:, :2] = d.astype(np.float16).view(np.uint8)
        return blocks
    if kind == Q.Q6_K:  # w = d * scale * (q - 32), with a signed byte for the scale
        blocks[:, -2:] = np.array([std / (74 * 18.5)], np.float16).view(np.uint8)
        return blocks
    # Q4_K and Q5_K: w = d * scale * q - dmin * min.
    # Equal scales and mins centre each sub-block.
    levels = 16 if kind == Q.Q4_K else 32
    d = std / (36.5 * levels / math.sqrt(12))
    blocks[:, :4] = np.array([d, d * (levels - 1) / 2], np.float16).view(np.uint8)
    blocks[:, 8:12] = blocks[:, 4:8]
    blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return blocks


def add_hyperparameters(writer: gguf.GGUFWriter, preset: Preset) -> None:
    for key, value in {
        "block_count": preset.layers + preset.mtp_layers,
        "nextn_predict_layers": preset.mtp_layers,
        "leading_dense_block_count": preset.dense_layers,
        "context_length": preset.context,
        "vocab_size": preset.vocab,
        "embedding_length": HIDDEN,
        "feed_forward_length": preset.dense_width,
        "attention.head_count": preset.heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": Q_LORA,
        "attention.kv_lora_rank": KV_LORA,
        "attention.key_length": KV_LORA + ROPE,
        "attention.value_length": KV_LORA,
        "attention.key_length_mla": NOPE + ROPE,
        "attention.value_length_mla": V_DIM,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_DIM,
        "attention.indexer.top_k": INDEX_TOPK,
        "rope.dimension_count": ROPE,
        "expert_count": preset.experts,
        "expert_used_count": GLM_5.routes,
        "expert_shared_count": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_feed_forward_length": preset.expert_width,
        "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value,
    }.items():
        writer.add_uint32(f"{writer.arch}.{key}", value)
    if preset.shares_top_k:
        computes = [_has_indexer(preset, layer) for layer in range(preset.layers)]
        writer.add_array(f"{writer.arch}.attention.indexer.types", computes)
    writer.add_rope_freq_base(preset.rope_base)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_expert_weights_scale(2.5)
    writer.add_expert_weights_norm(True)


def add_tokenizer(writer: gguf.GGUFWriter, vocab: int) -> None:
    """A byte-level BPE vocabulary: the 256 bytes, runs of letters, special tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    runs = (
        "".join(run)
        for n in (2, 3, 4)
        for run in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=n)
    )
    merged = list(itertools.islice(runs, vocab - len(tokens) - len(SPECIAL_TOKENS)))
    tokens += merged
    kinds = [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * len(
        SPECIAL_TOKENS
    )
    tokens += SPECIAL_TOKENS

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("glm4")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([f"{run[:-1]} {run[-1]}" for run in merged])
    writer.add_bos_token_id(tokens.index("[gMASK]"))
    writer.add_eos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eot_token_id(tokens.index("<|user|>"))
    writer.add_eom_token_id(tokens.index("<|observation|>"))
    writer.add_chat_template(
        "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def write(path: Path, preset: Preset) -> None:
    writer = gguf.GGUFWriter(path, "glm-dsa")
    add_hyperparameters(writer, preset)
    add_tokenizer(writer, preset.vocab)
    tensors = list(model_tensors(preset))
    for name, shape, kind in tensors:
        writer.add_tensor_info(
            name, shape, np.dtype(np.float32), byte_size(shape, kind), raw_dtype=kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    if preset.has_weights:
        rng = np.random.default_rng(0)
        for tensor in tensors:
            writer.write_tensor_data(random_weights(rng, *tensor))
        writer.close()
    else:
        writer.close()
        sizes = [
            path.stat().st_size,
            *(byte_size(shape, kind) for _, shape, kind in tensors),
        ]
        os.truncate(
            path, sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes)
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("preset", choices=PRESETS)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    write(args.out, PRESETS[args.preset])
    print(f"{args.out}: {args.out.stat().st_size / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
