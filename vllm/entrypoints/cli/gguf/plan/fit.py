# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Whether one set of options fits on a kind of GPU, and with how much context."""

import bisect
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from vllm.entrypoints.cli.gguf.plan.model import Model
from vllm.entrypoints.cli.gguf.plan.options import Options
from vllm.entrypoints.cli.gguf.plan.refusals import check_options
from vllm.entrypoints.cli.gguf.plan.workload import workload
from vllm.platforms.gpu_survey import Gpu
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.planning.footprint import Footprint
from vllm.transformers_utils.gguf.planning.working_memory import (
    Workload,
    host_bytes,
    model_buffers,
    working_parts,
)
from vllm.utils.math_utils import cdiv

_USEFUL_CONTEXT = 32_768


@dataclass(frozen=True)
class Fit:
    model: Model
    gpu: Gpu
    options: Options
    host_memory: int | None = None
    """In bytes, if it is known."""

    def but(self, **changes: Any) -> "Fit":
        return replace(self, options=replace(self.options, **changes))

    def check(self) -> None:
        """Raises if `serve` would refuse the options."""
        check_options(self.model, self.gpu, self.options)

    @property
    def layer_count(self) -> int:
        """With the MTP layer, if that drafts."""
        return self.model.config["num_hidden_layers"] + self.options.layout.mtp

    @cached_property
    def ranks(self) -> list[Footprint]:
        self.check()
        layout, storage = self.options.layout, self.options.storage
        ranks = self.model.footprints.of(layout, storage)
        if not (draft := self.model.draft_of(self.options)):
            return ranks
        size, stages = layout.tensor_parallel, layout.pipeline_parallel
        last = [i for i in range(len(ranks)) if i // size % stages == stages - 1]
        storage = replace(storage, offload_bytes=0, adapter_rank=0, host_layers=0)
        drafts = draft.footprints.of(draft.as_draft(layout), storage)
        for index, more in zip(last, drafts, strict=True):
            sums = (n + getattr(more, name) for name, n in vars(ranks[index]).items())
            ranks[index] = Footprint(*sums)
        return ranks

    @cached_property
    def is_refused(self) -> bool:
        try:
            return not self.ranks
        except GGUFError:
            return True

    def workload(self, context: int) -> Workload:
        return workload(self.model, self.gpu, self.options, context)

    def working_parts(self, context: int) -> dict[str, int]:
        """Some grow with the context that is served."""
        settings = self.options.layout, self.workload(context), self.options.storage
        parts = working_parts(self.model.config, *settings)
        parts["uploaded experts"] = max(rank.upload_bytes for rank in self.ranks)
        if draft := self.model.draft_of(self.options):
            parts["draft's buffers"] = sum(
                model_buffers(draft.config, *settings).values()
            )
        return parts

    @property
    def _block_tokens(self) -> int:
        return self.options.block_slots * self.options.decode_context_parallel_size

    def _blocks_for(self, context: int) -> int:
        """The engine keeps one more, which no request may use."""
        return cdiv(context, self._block_tokens) + 1

    @cached_property
    def _given_blocks(self) -> int | None:
        options = self.options
        if options.num_gpu_blocks_override or not options.kv_cache_memory_bytes:
            return options.num_gpu_blocks_override
        block = options.block_slots * max(rank.slot_bytes for rank in self.ranks)
        return options.kv_cache_memory_bytes // block

    def _budget(self, context: int) -> int:
        """For weights and cache. A cache of a given size ignores the utilization."""
        share = self.options.gpu_memory_utilization if self._given_blocks is None else 1
        working = sum(self.working_parts(context).values())
        return int(self.gpu.memory_bytes * share) - working

    def _blocks(self, context: int) -> int:
        """All ranks of a replica get as many as the fullest one has room for."""
        budget, size = self._budget(context), self.options.block_slots
        room = min(
            (budget - rank.weight_bytes) // (size * max(1, rank.slot_bytes))
            for rank in self.ranks
        )
        if self._given_blocks is None:
            return room
        return self._given_blocks if self._given_blocks <= room else 0

    @cached_property
    def longest_context(self) -> int:
        most, step = self.model.whole_context(self.options), self._block_tokens
        if not self.options.enable_chunked_prefill:
            most = min(most, self.options.max_num_batched_tokens or most)

        def is_too_long(context: int) -> bool:
            return self._blocks(context) < self._blocks_for(context)

        if not is_too_long(most):
            return most
        return step * bisect.bisect(range(step, most, step), False, key=is_too_long)

    @property
    def context(self) -> int:
        """What is served. If nothing fits, the least that could be."""
        return self.options.max_model_len or self.longest_context or self._block_tokens

    @cached_property
    def host_bytes(self) -> int:
        """Of all ranks together."""
        return host_bytes(self.ranks)

    @property
    def missing_host_bytes(self) -> int:
        if self.host_memory is None:
            return 0
        return max(0, self.host_bytes - self.host_memory)

    @property
    def fits(self) -> bool:
        return self.context <= self.longest_context and not self.missing_host_bytes

    @property
    def is_useful(self) -> bool:
        return self.has_room_on_gpus and not self.missing_host_bytes

    @property
    def has_room_on_gpus(self) -> bool:
        """For the context that was asked for, or else for a fair one."""
        fair = min(_USEFUL_CONTEXT, self.model.whole_context(self.options))
        wanted = self.options.max_model_len or fair
        return not self.is_refused and wanted <= self.longest_context

    @cached_property
    def replica_tokens(self) -> int:
        context = min(self.context, self.longest_context) or self.context
        return max(0, self._blocks(context) - 1) * self._block_tokens

    @property
    def cache_tokens(self) -> int:
        return self.replica_tokens * self.options.data_parallel_size

    @property
    def missing_bytes(self) -> int:
        """On the fullest GPU, or else in a cache of a given size."""
        context = min(self.context, self.model.whole_context(self.options))
        needed, size = self._blocks_for(context), self.options.block_slots
        given = needed if self._given_blocks is None else self._given_blocks
        most = max(r.weight_bytes + given * size * r.slot_bytes for r in self.ranks)
        in_cache = (needed - given) * size * max(r.slot_bytes for r in self.ranks)
        return max(0, most - self._budget(context), in_cache)

    @property
    def command(self) -> str:
        options = replace(self.options, max_model_len=self.context)
        return options.command(self.model.reference)
