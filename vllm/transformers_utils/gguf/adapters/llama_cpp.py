# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reads an adapter as llama.cpp's `convert_lora_to_gguf.py` writes it."""

import math
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import regex as re
import torch

from vllm.transformers_utils.gguf.adapters.targets import (
    KV_B,
    MERGE,
    OTHER_BASE,
    Base,
    Factors,
    paired,
)
from vllm.transformers_utils.gguf.configs.architectures import ARCHITECTURES
from vllm.transformers_utils.gguf.errors import GGUFError, name_some
from vllm.transformers_utils.gguf.format.header import Tensor, opened, read_header
from vllm.transformers_utils.gguf.format.model import GGUFModel

_CONVERT_AGAIN = "Convert the adapter again, or name its PEFT folder"
_FACTOR = re.compile(r"(.+)\.weight\.lora_([ab])")
_IN_A_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)", re.ASCII)

_ALPHA, _ACTIVATION = "adapter.lora.alpha", "adapter.alora.invocation_tokens"
# The last two are notes for clients, on which llama.cpp does not act either.
_KEYS = ("adapter.type", _ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix")

# A tensor's name in the file, and transformers' name for its module.
_OUTER = {"token_embd": "model.embed_tokens", "output": "lm_head"}
_MLP = ("gate", "up", "down")
_LAYER = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "q_a", "q_b")},
    **{f"attn_{x}": f"self_attn.{KV_B}" for x in ("kv_b", "k_b", "v_b")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in _MLP},
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in _MLP},
    **{f"ffn_{x}_exps": "mlp.experts" for x in (*_MLP, "gate_up")},
    "ffn_gate_inp": "mlp.gate",
}


def _module(name: str) -> str:
    match = _IN_A_LAYER.fullmatch(name)
    if match and match[2] in _LAYER:
        return f"model.layers.{match[1]}.{_LAYER[match[2]]}"
    return _OUTER.get(name, f"?{name}")  # which is no module's name


def _check_keys(file: GGUFModel, base: Base) -> None:
    if (kind := file.find("general.type", str) or "model") != "adapter":
        remedy = "Name a file that convert_lora_to_gguf.py wrote, or a PEFT folder"
        raise file.error(f"its general.type is {kind}, so it is no adapter", remedy)
    if (kind := file.require("adapter.type", str)) != "lora":
        raise file.error(f"its adapter.type is {kind}, not lora", MERGE)
    name = file.require("general.architecture", str)
    table = ARCHITECTURES.get(name)
    variants = filter(None, (table, table and table.with_experts))
    if base.config.model_type not in (variant.model_type for variant in variants):
        cause = (
            f"it is for the architecture {name}, but the model is a "
            f"{base.config.model_type}"
        )
        raise file.error(cause, OTHER_BASE)
    if file.metadata.get(_ACTIVATION):
        cause = "it is an activated LoRA (aLoRA), which vLLM would apply to every token"
        raise file.error(cause, "Use an ordinary LoRA")
    own = (key for key in file.metadata if key.startswith("adapter."))
    if unknown := [key for key in own if key not in (*_KEYS, _ACTIVATION)]:
        cause = f"its unknown keys {name_some(unknown)} might change the output"
        raise file.error(cause, _CONVERT_AGAIN)


def _values(tensor: Tensor) -> torch.Tensor:
    with opened(tensor.path) as file:
        raw = np.fromfile(file, np.uint8, tensor.nbytes, offset=tensor.offset)
    try:
        values = gguf.dequantize(raw, gguf.GGMLQuantizationType(tensor.type))
    except (NotImplementedError, ValueError):
        cause = f"tensor {tensor.name} cannot be read as {tensor.type_name}"
        raise GGUFError(tensor.path, cause, _CONVERT_AGAIN) from None
    return torch.from_numpy(values).view(tensor.shape)


def _half_of_kv_b(path: Path, name: str, factors: Factors, base: Base) -> Factors:
    """`attn_k_b`'s or `attn_v_b`'s change, as one of the whole `kv_b_proj`.

    The factor on the latent's side is the same for all heads. The other has a matrix
    for each head. `attn_k_b` is stored transposed, so its factors swap roles.
    """
    config, is_keys = base.config, name.endswith("attn_k_b")
    heads, nope = config.num_attention_heads, config.qk_nope_head_dim
    rows = slice(nope) if is_keys else slice(nope, None)
    a, b = (factor if factor.ndim > 2 else factor[None] for factor in factors)
    if is_keys:
        a, b = b.mT, a.mT
    whole = torch.zeros(heads, nope + config.v_head_dim, b.shape[-1])
    if b.shape != whole[:, rows].shape or len(a) not in (1, heads):
        shapes = " and ".join(str(list(factor.shape)) for factor in factors)
        cause = f"its factors for {name} have the shapes {shapes}, which do not fit"
        raise GGUFError(path, cause, OTHER_BASE)
    if not (a == a[0]).all():
        cause = f"its factors for {name} give each head a LoRA of its own"
        raise GGUFError(path, cause, MERGE)
    whole[:, rows] = b
    return Factors(a[0], whole.flatten(0, 1))


def _sum(first: Factors, second: Factors) -> Factors:
    if torch.equal(first.a, second.a):  # the two halves of one LoRA
        return Factors(first.a, first.b + second.b)
    return Factors(torch.cat([first.a, second.a]), torch.cat([first.b, second.b], 1))


def _in_model_order(path: Path, name: str, factors: Factors, base: Base) -> Factors:
    module = _module(name)
    if name.endswith(("attn_k_b", "attn_v_b")):
        factors = _half_of_kv_b(path, name, factors, base)
    elif name == "token_embd":  # a row for each token, to be looked up
        factors = Factors(factors.a.transpose(0, -1), factors.b)
    base.check_shapes(path, module, factors)
    if run := base.targets[module].interleaved_rows:
        pairs = factors.b.unflatten(0, (-1, run // 2, 2))
        return Factors(factors.a, pairs.transpose(1, 2).flatten(0, 2))
    return factors


def read(path: Path, base: Base) -> dict[str, Factors]:
    header = read_header(path)
    file = GGUFModel([path], header.metadata, {})
    _check_keys(file, base)
    if not math.isfinite(alpha := file.find(_ALPHA, float) or 0):
        raise file.error(f"its {_ALPHA} is {alpha}", _CONVERT_AGAIN)
    matches = {tensor: _FACTOR.fullmatch(tensor.name) for tensor in header.tensors}
    if others := [tensor.name for tensor, match in matches.items() if not match]:
        cause = f"it has weights that are no LoRA factors ({name_some(others, 3)})"
        raise file.error(cause, MERGE)
    names = {tensor: match.groups() for tensor, match in matches.items() if match}
    base.check_names(path, {_module(name): name for name, _ in names.values()})

    pairs: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for tensor, (name, side) in names.items():
        pairs[name][side] = _values(tensor)
    adapter: dict[str, Factors] = {}
    for name, halves in pairs.items():
        if name.endswith(("attn_k_b", "attn_v_b")) and f"{name[:-3]}kv_b" in pairs:
            cause = f"it changes {name} twice: also as a part of attn_kv_b"
            raise file.error(cause, _CONVERT_AGAIN)
        a, b = _in_model_order(path, name, paired(path, name, halves), base)
        # As in llama.cpp: each tensor's own rank counts, and no alpha means no scale.
        factors, module = Factors(a, b * (alpha / len(a) or 1)), _module(name)
        adapter[module] = (
            _sum(adapter[module], factors) if module in adapter else factors
        )
    return adapter
