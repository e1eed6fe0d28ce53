# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a worker's layers on the host share: threads, and room on the GPU."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.utils import get_pp_indices
from vllm.kernels.common import native
from vllm.kernels.common.self_check import KernelMismatch, own_defaults
from vllm.kernels.gguf import grids
from vllm.kernels.gguf.cuda_moe import Mlp
from vllm.kernels.gguf.hand_over import Hosted, Mailbox
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.gguf.host import cores, memory, trials
from vllm.model_executor.layers.quantization.gguf.host.uploads import (
    Piece,
    Uploads,
    pieces_of,
)
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf.planning.plan import LoadPlan
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list
from vllm.utils.mem_utils import format_gib
from vllm.utils.torch_utils import available_cpu_count

logger = init_logger(__name__)

MOST_HOST_TOKENS = 4096
"""Larger batches are uploaded whatever the rates, unless the user sets a threshold."""


@dataclass
class Layer:
    hosted: Hosted
    pieces: Sequence[Piece]
    later: Sequence[Piece] = ()
    """Those of the next layer of the same model."""


def _place_on_this_machine(config: Any, plan: LoadPlan) -> tuple[int, int]:
    """This worker's number among those that have experts on the host, and theirs."""
    parallel, layers = config.parallel_config, config.model_config.hf_config
    size, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    hosted = {n for n in plan.expert_layers if n < config.offload_config.n_cpu_moe}
    first = parallel.rank - parallel.rank % parallel.local_world_size
    hosting = []
    for rank in range(first, first + parallel.local_world_size):
        ends = get_pp_indices(layers.num_hidden_layers, rank // size % stages, stages)
        if rank == parallel.rank or not hosted.isdisjoint(range(*ends)):
            hosting.append(rank)
    replica = parallel.data_parallel_rank_local or 0
    replicas = max(parallel.data_parallel_size_local, replica + 1)
    count = len(hosting)
    return replica * count + hosting.index(parallel.rank), replicas * count


class Runtime:
    def __init__(self, config: Any, plan: LoadPlan, moe: FusedMoEConfig) -> None:
        self.settings, parallel = config.offload_config, config.parallel_config
        cpus = get_allowed_cpu_list()
        rank, ranks = _place_on_this_machine(config, plan)
        workers = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        threads = self.settings.cpu_moe_threads
        threads = threads or cores.default_threads(cpus, available_cpu_count(), workers)
        self.teams = cores.teams_of(cpus, threads, rank, ranks)
        self._has_nodes = len({cpu.numa_node for cpu in cpus}) > 1
        if self._has_nodes:
            memory.drop_cached(plan.files)

        self._most_tokens = config.scheduler_config.max_num_batched_tokens * moe.dp_size
        self.threshold: int = (
            self.settings.cpu_moe_upload_tokens or MOST_HOST_TOKENS + 1
        )
        """The fewest tokens for which experts are uploaded. `prepare` measures it."""
        self._dtype, self._top_k = config.model_config.dtype, moe.experts_per_token
        self._device = torch.device(current_platform.device_type)
        room = max(1, min(self._most_tokens, self.threshold - 1))
        sizes = room, moe.hidden_dim, self._top_k
        self._mailbox = Mailbox(self.teams, *sizes, self._dtype)
        self._uploads = Uploads(self._device)
        self._layers: list[Layer] = []
        self._is_checked = self._is_announced = False

    def add(self, shares: Sequence[Mlp | None], follows: bool) -> Layer:
        """`follows` is whether it runs in one step with the last one added."""
        pieces = pieces_of(list(filter(None, shares)))
        if follows and self._layers:
            self._layers[-1].later = pieces
        self._layers.append(Layer(Hosted(self._mailbox, shares), pieces))
        return self._layers[-1]

    def moe(
        self, layer: Layer, x: torch.Tensor, ids: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        if len(x) < self.threshold:
            return layer.hosted.moe(x, ids, scales)
        logger.info_once("A large batch takes its experts on the GPU.")
        return self._uploads.moe(layer.pieces, layer.later, x, ids, scales)

    @own_defaults()
    def prepare(self, layer: Layer) -> None:
        """For each layer, once all of its model's weights are loaded."""
        for each in sorted(self._layers, key=_nbytes, reverse=True):
            self._uploads.make_room(each.pieces)
        if layer.pieces and not self._is_checked:
            self._check(layer)
        if not self._is_announced:
            self._announce()
            self._choose_threshold(layer)
        grids.grid_of.cache_clear()  # as after any check

    def _batches(self, layer: Layer) -> trials.Batches:
        gate = next(filter(None, layer.hosted.shares)).gate
        sizes = gate.columns, len(gate.data), self._top_k
        return trials.Batches(*sizes, self._dtype, self._device)

    def _check(self, layer: Layer) -> None:
        def uploaded(*batch: torch.Tensor) -> torch.Tensor:
            return self._uploads.moe(layer.pieces, (), *batch)

        try:
            trials.check(layer.hosted, uploaded, self._batches(layer))
        except KernelMismatch as error:
            raise KernelMismatch(
                f"{error}, so this machine would give wrong tokens. Run `make "
                "gpu-check`, and use --cpu-offload-gb in place of --cpu-moe."
            ) from None
        self._is_checked = True

    def _announce(self) -> None:
        by_node = Counter[int]()
        for layer in self._layers:
            for team, share in zip(self.teams, layer.hosted.shares, strict=True):
                by_node[team.node] += sum(weight.data.nbytes for weight in share or ())
        logger.info(
            "The routed experts of %d layers are in host memory: %s GiB, on %s threads "
            "(%s). Uploads take %s GiB of the GPU.",
            len(self._layers),
            format_gib(by_node.total()),
            " + ".join(str(team.threads) for team in self.teams),
            native.level(),
            format_gib(self._uploads.nbytes),
        )
        if self._has_nodes:
            memory.warn_if_misplaced(by_node)
        self._is_announced = True

    def _choose_threshold(self, layer: Layer) -> None:
        """All ranks measure at once, as they serve. They must take the same path."""
        reason, group = "as asked", get_tp_group().cpu_group
        if not self.settings.cpu_moe_upload_tokens:
            torch.distributed.barrier(group)
            reason = "as measured"
            if layer.pieces:
                batches, room = self._batches(layer), self._mailbox.most_tokens
                upload = trials.seconds(self._uploads.fill, layer.pieces)
                reason = f"as measured, at {_nbytes(layer) / upload / 1e9:.1f} GB/s"
                self.threshold = trials.break_even(
                    lambda n: trials.seconds(layer.hosted.moe, *batches.of(n)),
                    upload,
                    room,
                )
            least = torch.tensor(self.threshold)
            torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group)
            self.threshold = int(least)
        logger.info(
            "Experts are uploaded from %d tokens on, %s.", self.threshold, reason
        )


def _nbytes(layer: Layer) -> int:
    return sum(piece.nbytes for piece in layer.pieces)


_runtimes: "weakref.WeakValueDictionary[int, Runtime]" = weakref.WeakValueDictionary()


def runtime_of(config: VllmConfig, plan: LoadPlan, moe: FusedMoEConfig) -> Runtime:
    """An MTP layer has a config of its own, but with the main model's settings."""
    if (runtime := _runtimes.get(id(config.offload_config))) is None:
        runtime = _runtimes[id(config.offload_config)] = Runtime(config, plan, moe)
    return runtime
