# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The matrices of a model that an adapter may change, from the model's load plan."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from vllm.transformers_utils.gguf.configs.rules import Storage
from vllm.transformers_utils.gguf.errors import GGUFError, name_some
from vllm.transformers_utils.gguf.planning.plan import Assignment, LoadPlan

if TYPE_CHECKING:
    from vllm.config import LoRAConfig, ModelConfig

OTHER_BASE = "Serve the model that the adapter was trained on"
MERGE = "Merge the adapter into the original model, and convert that to GGUF"

EMBEDDINGS = ("embed_tokens", "lm_head")
KV_B = "kv_b_proj"
# vLLM's layers that stack several of transformers' modules, by the end of the name.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
_SINGLE = (
    *("q_proj", "q_b_proj", "kv_a_proj_with_mqa", KV_B, "o_proj", "down_proj"),
    *("wq_b", "wk", "weights_proj"),  # the indexer
    *EMBEDDINGS,
)
# A name with one of these between its dots is of routed experts, or of their router.
_ROUTED = {"experts", "gate", "router", "block_sparse_moe"}


class Factors(NamedTuple):
    """A matrix changes by `b @ a`, which includes the adapter's scale."""

    a: torch.Tensor
    """[rank, inputs]"""
    b: torch.Tensor
    """[outputs, rank]"""


@dataclass(frozen=True)
class Target:
    layer: str
    """vLLM's layer that holds the matrix."""
    outputs: int
    inputs: int
    is_enabled: bool
    """Whether the engine's options give that layer room for adapters."""
    interleaved_rows: int = 0
    """In each run of this many rows, a GGUF file alternates between the two halves."""


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _shapes(assignment: Assignment) -> list[tuple[int, ...]]:
    shapes = [tensor.shape for tensor in assignment.tensors]
    if assignment.storage == Storage.JOINED_KV_B:
        (heads, latent, nope), (_, value, _) = shapes
        return [(heads * (nope + value), latent)]
    if last_part(assignment.target) == "embed_tokens":  # its input is a one-hot token
        return [shapes[0][::-1]]
    return shapes


def _is_enabled(layer: str, options: "LoRAConfig") -> bool:
    kind = last_part(layer)
    if options.target_modules is None:
        return options.enable_embedding_modules or kind not in EMBEDDINGS
    return not {layer, kind, *_FUSED.get(kind, ())}.isdisjoint(options.target_modules)


def _targets(plan: LoadPlan, options: "LoRAConfig") -> Iterator[tuple[str, Target]]:
    for assignment in plan.assignments.values():
        layer = assignment.target.removesuffix(".weight")
        kind = last_part(layer)
        if kind not in _FUSED and kind not in _SINGLE:
            continue
        is_enabled = _is_enabled(layer, options)
        modules = _FUSED.get(kind, (kind,))
        for module, (outputs, inputs) in zip(modules, _shapes(assignment), strict=True):
            is_turned = assignment.interleaved and module != "v_proj"
            run = assignment.head_size if is_turned else 0
            name = layer.removesuffix(kind) + module
            yield name, Target(layer, outputs, inputs, is_enabled, run)


class Base:
    """A GGUF model and the engine's LoRA options, as an adapter meets them."""

    def __init__(self, model: "ModelConfig", plan: LoadPlan, options: "LoRAConfig"):
        self.config, self.options, self.source = model.hf_config, options, plan.source
        self.dtype: torch.dtype = options.lora_dtype  # type: ignore[assignment]
        self.targets = dict(_targets(plan, options))
        """By transformers' name for the module."""
        self.layers = {t.layer for t in self.targets.values() if t.is_enabled}
        """Those of vLLM's layers that get room for adapters."""

    def check_names(self, source: object, modules: dict[str, str]) -> None:
        """`modules` has transformers' names, each with the adapter's own for it."""
        if not modules:
            raise GGUFError(source, "it has no LoRA weights", "Save the adapter again")
        strange = {m: own for m, own in modules.items() if m not in self.targets}
        if routed := [own for m, own in strange.items() if _ROUTED & {*m.split(".")}]:
            cause = (
                f"it changes routed experts or their router ({name_some(routed, 3)}), "
                "which a GGUF model cannot apply"
            )
            remedy = f"{MERGE}, or train one for attention and the dense layers only"
            raise GGUFError(source, cause, remedy)
        if strange:
            names = name_some(strange.values(), 3)
            cause = f"it changes {names}, but the model has no such matrix to adapt"
            raise GGUFError(source, cause, OTHER_BASE)
        if off := {last_part(m) for m in modules if not self.targets[m].is_enabled}:
            names = " ".join(sorted(off))
            cause = f"it changes {names}, where this engine has no room for adapters"
            remedy = f"Add {names} to --lora-target-modules"
            if self.options.target_modules is None:
                remedy = "Start with --enable-lora-embedding-modules"
            raise GGUFError(source, cause, remedy)

    def check_shapes(self, source: object, module: str, factors: Factors) -> None:
        (a, b), target = factors, self.targets[module]
        rank = len(a) if a.ndim else 0
        needed = (rank, target.inputs), (target.outputs, rank)
        if not rank or (a.shape, b.shape) != needed:
            cause = (
                f"its factors for {module} have the shapes {list(b.shape)} and "
                f"{list(a.shape)}, but the model's matrix is "
                f"{[target.outputs, target.inputs]}"
            )
            raise GGUFError(source, cause, OTHER_BASE)


def paired(source: object, name: str, halves: dict[str, torch.Tensor]) -> Factors:
    """`halves` should hold an "a" and a "b"."""
    if len(halves) != 2:
        cause = f"it has only one of the two factors for {name}"
        raise GGUFError(source, cause, "Save or convert the adapter again")
    return Factors(**halves)
