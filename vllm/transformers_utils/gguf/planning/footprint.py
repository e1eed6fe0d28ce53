# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a model's weights and cache take on each rank, by the plan that loads it."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from vllm.transformers_utils.gguf.configs.rules import (
    Split,
    Storage,
    is_latent,
    reuses_top_k,
)
from vllm.transformers_utils.gguf.errors import GGUFError
from vllm.transformers_utils.gguf.planning.plan import Assignment, LoadPlan
from vllm.transformers_utils.gguf.planning.sharding import Part, parts_of
from vllm.utils.math_utils import round_up

ALL_LAYERS = 1 << 30
_NAMING = "target", "tensors"  # the fields in which assignments of one kind differ


@dataclass(frozen=True)
class Layout:
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: bool = False
    mtp: bool = False
    context_parallel: int = 1
    """How many of the tensor-parallel ranks divide a cache between them."""
    data_parallel: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel

    @property
    def expert_ranks(self) -> int:
        """Replicas do not repeat the routed experts: all their ranks divide them."""
        return self.tensor_parallel * self.data_parallel


@dataclass(frozen=True)
class StorageOptions:
    float_bytes: int = 2
    """Of the model's dtype, which activations and dequantized weights have."""
    cache_value_bytes: int = 2
    offload_bytes: int = 0
    """How much of its layers' weights a rank leaves on the host."""
    offload_names: tuple[str, ...] = ()
    """If there are any, only weights with one of these in their name are left there."""
    adapter_rank: int = 0
    """The ranks of all LoRA adapters that there is room for, summed."""
    host_layers: int = 0
    """The layers below this number have their routed experts in host memory."""


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    """On the GPU, with the room for adapters."""
    cache_bytes_per_token: int
    """For each token of a context. With a divided cache, that is an average."""
    slot_bytes: int = 0
    """For each token that this rank does hold."""
    offloaded_bytes: int = 0
    host_expert_bytes: int = 0
    upload_bytes: int = 0
    """The GPU's room for the largest layer of those experts. No part of the weights."""


def host_layers_of(vllm_config: Any) -> int:
    """An engine's `host_layers`. Only a HostOffloadConfig has any."""
    return getattr(vllm_config.offload_config, "n_cpu_moe", 0)


def _stage_layers(plan: LoadPlan, c: SimpleNamespace, layout: Layout) -> list[range]:
    count, stages = c.num_hidden_layers, layout.pipeline_parallel
    ends = [(0, count)]
    if stages > 1:
        from vllm.distributed.utils import get_pp_indices

        try:
            ends = [get_pp_indices(count, stage, stages) for stage in range(stages)]
        except ValueError:
            cause = f"VLLM_PP_LAYER_PARTITION is not {count} layers in {stages} stages"
            raise GGUFError(plan.source, cause, "Correct it, or unset it") from None
    drafts = c.num_nextn_predict_layers if layout.mtp else 0
    return [range(start, stop + drafts * (stop == count)) for start, stop in ends]


def _held(plan: LoadPlan, c: SimpleNamespace, layers: range) -> Iterator[Assignment]:
    # The draft shares the main model's head once it is loaded.
    for target, assignment in (plan.draft | plan.assignments).items():
        match target.split("."):
            case ["model", "layers", _, "head"]:
                held = False
            case ["model", "layers", layer, *_]:
                held = int(layer) in layers
            case ["model", "embed_tokens"]:
                held = layers.start == 0 or layers.stop > c.num_hidden_layers
            case ["lm_head"] if c.tie_word_embeddings and layers.start == 0:
                held = False
            case _:
                held = layers.stop >= c.num_hidden_layers
        if held:
            yield assignment


def _alike(assignments: Iterable[Assignment]) -> list[tuple[Assignment, int]]:
    """One of each kind with its count, since most layers repeat another's shapes.

    Routed experts stay apart: a rank's share of them may differ from layer to layer.
    """
    kinds: dict[Any, Assignment] = {}
    counts = Counter[Any]()
    for each in assignments:
        words = each.target.split(".")
        name = each.target if each.split == Split.EXPERTS else tuple(words[3:] or words)
        shapes = tuple((tensor.shape, tensor.type) for tensor in each.tensors)
        kind = name, shapes, *(v for k, v in vars(each).items() if k not in _NAMING)
        kinds.setdefault(kind, each)
        counts[kind] += 1
    return [(kinds[kind], count) for kind, count in counts.items()]


def _parts(assignment: Assignment, layout: Layout, rank: int) -> list[Part]:
    """`rank` counts through the tensor-parallel ranks of all replicas."""
    size = layout.tensor_parallel
    if assignment.split != Split.EXPERTS:
        # Each rank then takes some of the tokens through the whole shared expert.
        divides_tokens = layout.expert_parallel and layout.data_parallel > 1
        if divides_tokens and ".shared_experts." in assignment.target:
            size = 1
        return parts_of(assignment, rank % size, size)
    if not layout.expert_parallel:
        return parts_of(assignment, rank, layout.expert_ranks)
    experts = range(rank, assignment.tensors[0].shape[0], layout.expert_ranks)
    return parts_of(assignment, rank=0, size=1, experts=experts)  # each one whole


def _bytes(
    assignment: Assignment, parts: list[Part], c: SimpleNamespace, float_bytes: int
) -> int:
    # Without an indexer, a GPU's backend is upstream's, and takes kv_b dequantized.
    keeps_halves = assignment.storage == Storage.JOINED_KV_B and hasattr(
        c, "index_topk"
    )
    if assignment.storage == Storage.PACKED or keeps_halves:
        return sum(math.prod(part.packed_shape) for part in parts)
    return float_bytes * sum(part.values for part in parts)


def _duplicate_kv_b_bytes(
    assignment: Assignment,
    parts: list[Part],
    c: SimpleNamespace,
    layout: Layout,
    storage: StorageOptions,
) -> int:
    """Dense MLA's fused attention block has its own `attn_k_b` and `attn_v_b`."""
    if not assignment.target.endswith(".kv_b_proj.weight") or hasattr(c, "index_topk"):
        return 0
    is_fp8 = storage.cache_value_bytes == 1
    if is_fp8 or storage.adapter_rank or layout.context_parallel > 1:
        return 0
    if assignment.storage == Storage.JOINED_KV_B:
        return sum(math.prod(part.packed_shape) for part in parts)
    return storage.float_bytes * sum(part.values for part in parts)


def _adapted_values(assignment: Assignment, parts: list[Part]) -> int:
    """A matrix's inputs and outputs, which each rank of an adapter has a value for."""
    if assignment.storage == Storage.JOINED_KV_B:
        (heads, latent, nope), (_, value, _) = (part.shape for part in parts)
        return latent + heads * (nope + value)
    is_router = assignment.target.endswith(".gate.weight")
    if is_router or len(assignment.tensors[0].shape) != 2:
        return 0
    return sum(sum(part.shape[1:]) for part in parts)


def latent_row_bytes(config: dict[str, Any], storage: StorageOptions) -> int:
    """A token's latent and RoPE key, in one layer's cache."""
    latent, rope = config["kv_lora_rank"], config["qk_rope_head_dim"]
    if storage.cache_value_bytes > 1 or "index_topk" not in config:
        return (latent + rope) * storage.cache_value_bytes
    # Our `Fp8Row`: the key keeps 16 bits, a scale follows, and both parts are aligned.
    return sum(round_up(part, 16) for part in (latent, 2 * rope + 4))


def _slot_bytes(
    c: SimpleNamespace, layers: range, layout: Layout, storage: StorageOptions
) -> int:
    if not is_latent(vars(c)):
        heads = max(1, c.num_key_value_heads // layout.tensor_parallel)
        return len(layers) * heads * 2 * c.head_dim * storage.cache_value_bytes
    indexers = sum(not reuses_top_k(c, layer) for layer in layers)
    keys = indexers * getattr(c, "index_head_dim", 0) * storage.float_bytes
    return len(layers) * latent_row_bytes(vars(c), storage) + keys


def _is_movable(each: Assignment, is_in_a_layer: bool, storage: StorageOptions) -> bool:
    """By --cpu-offload-gb."""
    names = storage.offload_names
    is_named = not names or any(f".{name}." in f"{each.target}." for name in names)
    return is_in_a_layer and is_named


class Footprints:
    """One model's, in any layout. It remembers what several layouts have in common."""

    def __init__(self, plan: LoadPlan, config: dict[str, Any]) -> None:
        self._plan, self._c = plan, SimpleNamespace(**config)
        self._kinds = functools.cache(self._find_kinds)
        self._weights = functools.cache(self._sum_weights)

    def _find_kinds(self, layers: range) -> list[tuple[Assignment, int, bool]]:
        """With its count, and whether it is in a layer of the main model."""
        groups: dict[bool, list[Assignment]] = {False: [], True: []}
        for each in _held(self._plan, self._c, layers):
            is_main = each.target in self._plan.assignments
            groups[is_main and each.target.startswith("model.layers.")].append(each)
        return [(*kind, key) for key, group in groups.items() for kind in _alike(group)]

    def _sum_weights(
        self, layers: range, layout: Layout, storage: StorageOptions, rank: int
    ) -> tuple[int, int, dict[int, int]]:
        """The bytes of all but routed experts, those that may be offloaded, and by
        layer those of the routed experts.
        """
        total, movable, experts = 0, 0, {}
        for each, count, is_in_a_layer in self._kinds(layers):
            parts = _parts(each, layout, rank)
            nbytes = count * (
                _bytes(each, parts, self._c, storage.float_bytes)
                + _duplicate_kv_b_bytes(each, parts, self._c, layout, storage)
            )
            if each.split == Split.EXPERTS:
                experts[each.layer] = nbytes
                continue
            total += nbytes
            if is_in_a_layer and storage.adapter_rank:
                values = count * storage.adapter_rank * _adapted_values(each, parts)
                total += values * storage.float_bytes
            movable += nbytes if _is_movable(each, is_in_a_layer, storage) else 0
        return total, movable, experts

    def _footprint(
        self, layers: range, layout: Layout, storage: StorageOptions, rank: int
    ) -> Footprint:
        total, movable, experts = self._weights(
            layers,
            replace(layout, context_parallel=1, mtp=False),
            replace(storage, cache_value_bytes=0, offload_bytes=0, host_layers=0),
            rank,
        )
        hosted = []
        for each, _, is_in_a_layer in self._kinds(layers):
            if each.split != Split.EXPERTS:
                continue
            if each.layer < storage.host_layers:
                hosted.append(experts[each.layer])
                continue
            total += experts[each.layer]
            movable += experts[each.layer] * _is_movable(each, is_in_a_layer, storage)
        # vLLM moves whole parameters, so it may pass its limit by part of one.
        moved = min(movable, storage.offload_bytes)
        slot = _slot_bytes(self._c, layers, layout, storage)
        per_token = math.ceil(slot / layout.context_parallel)
        on_the_host = moved, sum(hosted), max(hosted, default=0)
        return Footprint(total - moved, per_token, slot, *on_the_host)

    def of(self, layout: Layout, storage: StorageOptions) -> list[Footprint]:
        """One for each rank, in the order of ranks: by replica, and then by stage."""
        by_place = {}
        for stage, layers in enumerate(_stage_layers(self._plan, self._c, layout)):
            for rank in range(layout.expert_ranks):
                place = rank // layout.tensor_parallel, stage, rank
                by_place[place] = self._footprint(layers, layout, storage, rank)
        return [by_place[place] for place in sorted(by_place)]


def footprints(
    plan: LoadPlan, config: dict[str, Any], layout: Layout
) -> list[Footprint]:
    """One for each rank, in the order of ranks, with 16-bit activations and cache."""
    return Footprints(plan, config).of(layout, StorageOptions())
