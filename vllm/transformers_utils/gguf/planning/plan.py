# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The load plan: every parameter gets one source, and every tensor is accounted for."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import regex as re

from vllm.transformers_utils.gguf.configs.architectures import architecture_of
from vllm.transformers_utils.gguf.configs.rules import (
    Rule,
    Split,
    Storage,
    draft_rules,
    fused_tensors,
    indexer_rules,
    outer_rules,
    reuses_top_k,
)
from vllm.transformers_utils.gguf.errors import GGUFError, name_some
from vllm.transformers_utils.gguf.format.header import HeaderDigest, Tensor
from vllm.transformers_utils.gguf.format.model import (
    CONVERT_AGAIN,
    FREQUENCY_FACTORS,
    GGUFModel,
)
from vllm.transformers_utils.gguf.planning.companions import (
    unused_companions,
    with_factors,
)
from vllm.utils.gguf_formats import BY_NAME, FORMATS

PLAN_FILE = "gguf_plan.json"
DRAFT_MODEL = "draft_model."
"""Starts the names of a whole model's modules when it drafts."""

MTP_LAYER = "the MTP layer, which only speculative decoding uses"
UNUSED_INDEXER = "indexers in layers that reuse an earlier top-k"
SECOND_LAYOUT = "a second layout of the same weights"
IN_THE_CONFIG = "RoPE factors, which the config now holds"

_LAYER_TENSOR = re.compile(r"blk\.(\d{1,9})\.(.+)", re.ASCII)
# vLLM gives the draft the main model's table and head, which these repeat.
_DRAFT_COPIES = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")


@dataclass(frozen=True)
class Assignment:
    target: str
    tensors: tuple[Tensor, ...]
    storage: Storage
    split: Split
    head_size: int = 0
    interleaved: bool = False
    block: int = 0
    """In an MLP, the columns in a block of its down projection."""

    @property
    def layer(self) -> int:
        """The layer's number, or 0 outside the layers."""
        match = _LAYER_TENSOR.fullmatch(self.tensors[0].name)
        return int(match[1]) if match else 0


@dataclass(frozen=True)
class LoadPlan:
    files: dict[str, int]
    """The size of each file, by path. The first one names the model."""
    assignments: dict[str, Assignment]
    """By target."""
    skipped: dict[str, list[str]]
    """Names of tensors, by the reason that they are not loaded."""
    draft: dict[str, Assignment]
    """The assignments of the MTP model, if `draft_fault` is empty."""
    draft_fault: str
    """Why MTP cannot run on this file. Empty if it can."""
    digests: dict[str, HeaderDigest] = field(default_factory=dict)
    """By path. The plan holds only for files with these headers."""

    @property
    def source(self) -> str:
        return next(iter(self.files))

    @property
    def expert_layers(self) -> list[int]:
        """The layers that have routed experts, with the MTP layer, in order."""
        both = (self.draft | self.assignments).values()
        return sorted(each.layer for each in both if each.split == Split.EXPERTS)

    def find(self, target: str) -> Assignment | None:
        """A target's assignment in the main model, or else in the MTP model."""
        target = target.removeprefix(DRAFT_MODEL)
        return self.assignments.get(target) or self.draft.get(target)

    def require(self, target: str) -> Assignment:
        if assignment := self.find(target):
            return assignment
        remedy = "Drop the options that change the model, such as --hf-overrides"
        raise GGUFError(self.source, f"it has no tensor for {target}", remedy)

    def check_draft(self) -> None:
        if self.draft_fault:
            remedy = "Drop --speculative-config, or use a file with a whole MTP layer"
            raise GGUFError(self.source, f"MTP cannot run: {self.draft_fault}", remedy)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def read(cls, folder: str) -> "LoadPlan":
        if not (path := Path(folder, PLAN_FILE)).is_file():
            remedy = "Name a .gguf file as the model, or drop --quantization gguf"
            raise GGUFError(folder, "this is not a GGUF model", remedy)
        return _read_plan(path)


@functools.lru_cache(maxsize=2)  # safe: a changed plan gets another folder
def _read_plan(path: Path) -> LoadPlan:
    plan = json.loads(path.read_text("utf-8"))
    for key in ("assignments", "draft"):
        plan[key] = {name: _assignment(**a) for name, a in plan[key].items()}
    plan["digests"] = {p: HeaderDigest(*d) for p, d in plan.get("digests", {}).items()}
    return LoadPlan(**plan)


def _tensor(shape: list[int], factors: Any = None, **rest: Any) -> Tensor:
    return Tensor(shape=tuple(shape), factors=factors and _tensor(**factors), **rest)


def _assignment(
    target: str, tensors: list[Any], storage: str, split: str, **heads: Any
) -> Assignment:
    sources = tuple(_tensor(**tensor) for tensor in tensors)
    return Assignment(target, sources, Storage(storage), Split(split), **heads)


def _unfused(tensors: dict[str, Tensor], c: SimpleNamespace) -> dict[str, Tensor]:
    """Replaces each fused tensor by views of its parts, unless the file has those."""
    result, layouts = dict(tensors), fused_tensors(c)
    for name, fused in tensors.items():
        if not (match := _LAYER_TENSOR.fullmatch(name)) or match[2] not in layouts:
            continue
        parts = {f"blk.{match[1]}.{part}": n for part, n in layouts[match[2]].items()}
        if not tensors.keys().isdisjoint(parts):
            continue
        axis = int(len(fused.shape) > 2)  # a stack of experts has their rows fused
        stack, columns = fused.shape[:axis], fused.shape[axis + 1 :]
        check_shape(fused, (*stack, sum(parts.values()), *columns))
        del result[name]
        offset, stride = fused.offset, fused.nbytes // stack[0] if stack else 0
        for part, rows in parts.items():
            shape = (*stack, rows, *columns)
            result[part] = replace(
                fused, shape=shape, offset=offset, matrix_stride=stride
            )
            offset += fused.bytes_of(rows * math.prod(columns))
    return result


def _by_head(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """ik_llama.cpp writes a half of `kv_b` as one matrix, with the same bytes."""
    heads, rows, columns = shape
    is_flat = tensor.shape == (heads * rows, columns)
    return replace(tensor, shape=shape) if is_flat else tensor


class _Planner:
    def __init__(self, model: GGUFModel, c: SimpleNamespace) -> None:
        self.remedy = model.remedy
        self.tensors = _unfused(with_factors(model.tensors), c)
        self.unclaimed = dict.fromkeys(self.tensors)
        self.assignments: dict[str, Assignment] = {}
        self.skipped: dict[str, list[str]] = defaultdict(list)
        self.missing: list[str] = []
        for name, reason in unused_companions(model.tensors).items():
            self.skip([name], reason)

    def skip(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            if name in self.unclaimed:
                del self.unclaimed[name]
                self.skipped[reason].append(name)
                if factors := self.tensors[name].factors:
                    self.skipped[reason].append(factors.name)

    def assign(self, rule: Rule, prefix: str = "", target_prefix: str = "") -> None:
        if rule.fallback:
            other = [prefix + name for name in rule.fallback.tensors]
            if any(prefix + name in self.tensors for name in rule.tensors):
                self.skip(other, SECOND_LAYOUT)
            elif any(name in self.tensors for name in other):
                rule = rule.fallback
        target = target_prefix + rule.target
        sources = []
        for name, shape in rule.tensors.items():
            if (tensor := self.tensors.get(prefix + name)) is None:
                self.missing.append(f"{prefix + name} (for {target})")
                continue
            if rule.storage == Storage.JOINED_KV_B:
                tensor = _by_head(tensor, shape)
            check_shape(tensor, shape, self.remedy)
            _check_type(tensor, rule)
            self.unclaimed.pop(prefix + name, None)
            sources.append(tensor)
        down = self.tensors.get(prefix + rule.blocks_of)
        self.assignments[target] = Assignment(
            target=target,
            tensors=tuple(sources),
            storage=rule.storage,
            split=rule.split,
            head_size=rule.head_size,
            interleaved=rule.interleaved,
            block=down.block_values if down else 0,
        )

    def faults(self, strays: Iterable[str]) -> str:
        found = []
        if self.missing:
            found.append(f"it lacks the tensors {name_some(self.missing)}")
        if strays := list(strays):
            found.append(f"no parameter takes its tensors {name_some(strays)}")
        return "; ".join(found)


def check_shape(
    tensor: Tensor,
    shape: tuple[int, ...],
    remedy: str = CONVERT_AGAIN,
    user: str = "the model",
) -> None:
    if tensor.shape != shape:
        cause = (
            f"tensor {tensor.name} has the shape {list(tensor.shape)}, but {user} "
            f"needs {list(shape)}"
        )
        raise GGUFError(tensor.path, cause, remedy)


def _check_type(tensor: Tensor, rule: Rule) -> None:
    # Ranks could not divide a bias inside its blocks.
    is_cut = len(tensor.shape) == 1 and rule.split != Split.NONE
    if tensor.type not in FORMATS or (is_cut and tensor.block_values > 1):
        cause = f"tensor {tensor.name} has the unsupported type {tensor.type_name}"
        remedy = f"Use a quantization made of {', '.join(BY_NAME)}"
        raise GGUFError(tensor.path, cause, CONVERT_AGAIN if is_cut else remedy)


def _plan_draft(
    model: GGUFModel, c: SimpleNamespace, layers: range, tensors: list[str]
) -> tuple[dict[str, Assignment], str]:
    """The MTP model's assignments, and what keeps it from loading, if anything.

    A fault is returned and not raised, since the file can still be served without MTP.
    """
    if not tensors:
        return {}, "the file has no MTP layer"
    planner = _Planner(model, c)
    embedding, _, head = outer_rules(c)
    planner.assign(embedding)
    try:
        for layer in layers:
            prefix, target = f"blk.{layer}.", f"model.layers.{layer}."
            for rule in (
                *architecture_of(model).layer_rules(c, layer),
                *draft_rules(c),
            ):
                planner.assign(rule, prefix, target)
            planner.assign(replace(head, target="head"), target_prefix=target)
            copies = (*_DRAFT_COPIES, *fused_tensors(c))
            planner.skip((prefix + name for name in copies), SECOND_LAYOUT)
    except GGUFError as error:
        return {}, error.cause
    faults = planner.faults(name for name in tensors if name in planner.unclaimed)
    return ({}, faults) if faults else (planner.assignments, "")


def make_plan(model: GGUFModel, config: dict[str, Any]) -> LoadPlan:
    c = SimpleNamespace(**config)
    planner = _Planner(model, c)
    planner.skip([FREQUENCY_FACTORS], IN_THE_CONFIG)
    for rule in outer_rules(c):
        planner.assign(rule)
    for layer in range(c.num_hidden_layers):
        prefix = f"blk.{layer}."
        for rule in architecture_of(model).layer_rules(c, layer):
            planner.assign(rule, prefix, f"model.layers.{layer}.")
        planner.skip((prefix + name for name in fused_tensors(c)), SECOND_LAYOUT)
        if reuses_top_k(c, layer):
            names = (
                prefix + name for rule in indexer_rules(c) for name in rule.tensors
            )
            planner.skip(names, UNUSED_INDEXER)
    drafts = range(
        c.num_hidden_layers, c.num_hidden_layers + c.num_nextn_predict_layers
    )
    matches = map(_LAYER_TENSOR.fullmatch, planner.tensors)
    draft_tensors = [m[0] for m in matches if m and int(m[1]) in drafts]
    planner.skip(draft_tensors, MTP_LAYER)
    if faults := planner.faults(planner.unclaimed):
        raise model.error(faults, model.remedy)
    draft, draft_fault = _plan_draft(model, c, drafts, draft_tensors)
    return LoadPlan(
        files={str(path): path.stat().st_size for path in model.paths},
        assignments=planner.assignments,
        skipped=dict(planner.skipped),
        draft=draft,
        draft_fault=draft_fault,
        digests=model.digests,
    )
