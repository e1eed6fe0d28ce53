# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A worker's side: it sets NCCL up as chosen, and gives each size to its winner."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from vllm.distributed.collectives import cache, candidates, status
from vllm.distributed.collectives.checks import Checker, describe_error
from vllm.distributed.collectives.choice import choice_of, get_unmeasured
from vllm.distributed.collectives.collective import Collective, Rank
from vllm.distributed.collectives.results import Measurements, Trial
from vllm.kernels.common.backend_status import STATUS
from vllm.logger import init_logger
from vllm.utils.nccl import pin_nccl_env
from vllm.v1.worker.ubatching import dbo_enabled

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

logger = init_logger(__name__)


def set_up_nccl(vllm_config: "VllmConfig") -> None:
    """NCCL reads its settings at its first use, so this comes before any."""
    if (choice := choice_of(vllm_config)) and choice.environment:
        pin_nccl_env(choice.environment)


class MeasuredAllReduce:
    """Takes the place that upstream's communicator keeps for an all-reduce on PCIe.

    What it declines goes on to upstream's other all-reduces, and at last to NCCL.
    """

    def __init__(self, rank: Rank, by_tokens: dict[int, Any]) -> None:
        self._rank, self._by_tokens = rank, by_tokens
        self._stream = torch.cuda.current_stream()

    def should_use(self, x: torch.Tensor) -> bool:
        hidden = self._rank.group.hidden_size
        return (
            x.shape[1:] == (hidden,)
            and x.stride() == (hidden, 1)
            and x.dtype == self._rank.dtype
            and self._by_tokens.get(len(x)) is not None
            # These kernels spin until their peers arrive. Beside another half-batch's
            # work, nothing says that all their thread blocks get to run.
            and not dbo_enabled()
        )

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        stream = torch.cuda.current_stream()
        if stream != self._stream and not torch.cuda.is_current_stream_capturing():
            stream.wait_stream(self._stream)  # two calls at once would share a buffer
            self._stream = stream
        return self._by_tokens[len(x)].all_reduce(x)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Warm-ups run on the capture's stream, and must end before a replay starts."""
        yield
        torch.accelerator.synchronize()

    def destroy(self) -> None:
        """There is nothing to close. See `Collective`."""


def _open(trial: Trial, rank: Rank, nccl: Any) -> Collective | Trial:
    """If it fails on any rank, all ranks get a `Trial` with that failure."""
    collective_type = candidates.get_collective(trial.name)
    cause = None
    try:
        collective = collective_type(rank, trial.tuning)
        tokens = collective.get_sizes(rank.group)[0]
        Checker(rank, nccl.all_reduce).check_eagerly(collective, tokens)
    except Exception as error:
        cause = describe_error(error)
    causes: list[str | None] = [None] * rank.peers.size()
    dist.all_gather_object(causes, cause, group=rank.peers)
    if cause := next(filter(None, causes), None):
        logger.warning_once("The all-reduce %s is left out: %s.", trial.name, cause)
        return Trial(trial.name, failure=cause)
    return collective


def open_winners(
    measured: Measurements, rank: Rank, nccl: Any, excluded: Sequence[str] = ()
) -> MeasuredAllReduce:
    """`nccl` is the group's PyNcclCommunicator, and `excluded` is `Choice.excluded`."""
    opened = {trial.name: nccl for trial in measured.trials if trial.is_nccl}
    opened[candidates.STOCK] = None  # upstream's communicator has it already
    spans = measured.spans()
    while trial := next((t for t, _ in spans if t.name not in opened), None):
        result = _open(trial, rank, nccl)
        if isinstance(result, Trial):
            trials = tuple(result if t is trial else t for t in measured.trials)
            measured = Measurements(trials, measured.forced)
            spans = measured.spans()
        else:
            opened[trial.name] = result
    for record in status.make_records(measured, spans, rank.group, excluded):
        STATUS.report(record)
    if rank.peers.rank() == 0:
        served = (f"{trial.name} from {sizes[0]}" for trial, sizes in spans)
        logger.info("All-reduces by their tokens: %s.", ", ".join(served))
    by_tokens = {tokens: opened[t.name] for t, sizes in spans for tokens in sizes}
    return MeasuredAllReduce(rank, by_tokens)


def measured_all_reduce(
    communicator: "CudaCommunicator", vllm_config: "VllmConfig | None"
) -> Any:
    """For a tensor-parallel group that was measured. Others keep what they have."""
    choice, own = choice_of(vllm_config), communicator.fi_pcie_ipc_ar_comm
    if communicator.unique_name.split(":")[0] != "tp":
        return own
    if not choice:
        if unmeasured := get_unmeasured(vllm_config):
            STATUS.report(status.make_default_record(*unmeasured))
        return own
    if own:
        STATUS.report(status.make_default_record(f"{candidates.STOCK_SWITCH} is set"))
        return own
    assert vllm_config is not None
    parallel = vllm_config.parallel_config
    first = communicator.ranks[0] % parallel.world_size
    first += parallel.data_parallel_index * parallel.world_size
    group, measured = choice.groups[first // parallel.tensor_parallel_size]
    if communicator.ca_comm and any(
        trial.name == candidates.STOCK and trial.failure and not trial.is_skipped
        for trial in measured.trials
    ):
        # It would otherwise get the inputs that `MeasuredAllReduce` declines.
        communicator.ca_comm.disabled = True
    rank = Rank(group, communicator.cpu_group, communicator.device, cache.folder())
    return open_winners(measured, rank, communicator.pynccl_comm, choice.excluded)
