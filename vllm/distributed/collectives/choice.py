# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Makes the choice once, in the launching process. It travels with the config.

No worker decides anything, so all ranks of a group use the same all-reduce.
"""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from vllm import envs
from vllm.distributed.collectives import cache, candidates, measuring
from vllm.distributed.collectives.candidates import Candidate
from vllm.distributed.collectives.results import Group, Measurements
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.transformers_utils.gguf import GGUFError

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

logger = init_logger(__name__)

SETTING = "VLLM_GGUF_ALL_REDUCE"
_MODES = ("auto", "measure", "off")


class Choice(NamedTuple):
    environment: dict[str, str]
    """NCCL's settings, for all workers."""
    groups: list[tuple[Group, Measurements]]
    """Each tensor-parallel group, in the order of its ranks."""
    excluded: tuple[str, ...] = ()
    """The kernels that support these groups, but that the user's settings rule out."""


class Unmeasured(NamedTuple):
    """Why there is no `Choice`. The workers report it in the backend status."""

    reason: str
    is_fallback: bool


def choice_of(vllm_config: "VllmConfig | None") -> Choice | None:
    model = vllm_config.model_config if vllm_config else None
    return getattr(model, "gguf_all_reduce", None)


def get_unmeasured(vllm_config: "VllmConfig | None") -> Unmeasured | None:
    """None if there is a `Choice`, or if the model is not GGUF."""
    model = vllm_config.model_config if vllm_config else None
    return getattr(model, "gguf_all_reduce_unmeasured", None)


def _set_unmeasured(model: Any, reason: str, is_fallback: bool = False) -> None:
    model.gguf_all_reduce_unmeasured = Unmeasured(reason, is_fallback)


def prefill_all_reduce_us(vllm_config: "VllmConfig", tokens: int) -> float | None:
    """One all-reduce on NCCL, which split steps use, in the slowest group."""
    choice = choice_of(vllm_config)
    trials = [measured.nccl for _, measured in choice.groups] if choice else []
    return max((trial.time_of(tokens) for trial in trials if trial), default=None)


def _setting() -> str:
    chosen = envs.VLLM_GGUF_ALL_REDUCE
    known = [*_MODES, *(candidate.name for candidate in candidates.CANDIDATES)]
    if chosen not in known:
        remedy = f"Set it to one of {', '.join(known)}"
        raise GGUFError(SETTING, f"{chosen!r} is not known", remedy)
    return chosen


def _launches_workers(parallel: "ParallelConfig") -> bool:
    """A worker makes a config for a draft model, and each API server makes its own."""
    is_api_server = parallel._api_process_count > 1 and parallel._api_process_rank >= 0
    return not (is_api_server or dist.is_initialized())


def _devices(parallel: "ParallelConfig") -> list[int] | None:
    """The workers' visible GPUs by rank. None if too few, which upstream reports."""
    count = parallel.world_size * parallel.data_parallel_size
    visible = range(current_platform.device_count())
    physical = [*map(current_platform.visible_device_id_to_physical_device_id, visible)]
    wanted = (parallel.assigned_physical_gpu_ids or physical)[:count]
    devices = [physical.index(gpu) for gpu in wanted if gpu in physical]
    return devices if len(devices) == count else None


def _obstacle(parallel: "ParallelConfig") -> str | None:
    if envs.VLLM_BATCH_INVARIANT:
        return "batch invariance fixes the order of each sum"
    if envs.VLLM_DISABLE_PYNCCL:
        return "VLLM_DISABLE_PYNCCL is set"
    if (
        parallel.distributed_executor_backend != "mp"
        or parallel.data_parallel_backend != "mp"
        or parallel.nnodes > 1
        or parallel.data_parallel_size_local != parallel.data_parallel_size
    ):
        return "Ray or other processes place the workers. See docs/collectives.md"
    return None


def _has_nvlink(group: Group) -> bool:
    """There, upstream has faster all-reduces than any of the candidates."""
    to_physical = current_platform.visible_device_id_to_physical_device_id
    return current_platform.is_fully_connected(list(map(to_physical, group.devices)))


def _allowed(group: Group, parallel: "ParallelConfig", setting: str) -> list[Candidate]:
    allowed = candidates.candidates_for(group)
    if parallel.disable_custom_all_reduce:
        allowed = [each for each in allowed if each.is_nccl]
    if setting in _MODES:
        return allowed
    named = [each for each in allowed if each.name == setting]
    if not named:
        cause = f"{setting} does not go with these GPUs, this model or other settings"
        others = ", ".join(each.name for each in allowed)
        raise GGUFError(SETTING, cause, f"Unset it, or set it to one of {others}")
    nccl = [] if named[0].is_nccl else [each for each in allowed if each.is_nccl]
    return nccl + named


def _measured(group: Group, tried: Sequence[Candidate], setting: str) -> Measurements:
    path = cache.path_for(group, tried)
    if (measured := None if setting == "measure" else cache.read(path)) is None:
        line = "Measuring all-reduces on GPUs %s, for at most %d s. It is kept in %s."
        logger.info(line, list(group.devices), measuring.SECONDS, path)
        measured = measuring.measure(group, candidates=tried)
        if measured.nccl:
            cache.write(path, measured)
    measured = Measurements(measured.trials, None if setting in _MODES else setting)
    table = "\n".join(measured.table())
    logger.info("All-reduces on GPUs %s:\n%s", list(group.devices), table)
    for trial in measured.trials:
        if trial.failure and not trial.is_unsupported:
            line = "The all-reduce %s is left out: %s. %s=measure tries it again."
            logger.warning(line, trial.name, trial.failure, SETTING)
        elif trial.failure and trial.name == setting:
            logger.warning("%s=%s has no effect: %s.", SETTING, setting, trial.failure)
    return measured


def _measure_groups(
    groups: list[Group], tried: list[Candidate], setting: str
) -> list[Measurements]:
    if len(groups) == 1:
        return [_measured(groups[0], tried, setting)]
    # NCCL's settings also apply between the groups, so all GPUs together decide them.
    devices = tuple(device for group in groups for device in group.devices)
    everyone = dataclasses.replace(groups[0], devices=devices)
    nccl = [each for each in tried if each.is_nccl]
    if not (best := _measured(everyone, nccl, setting).nccl):
        return []
    tried = [each for each in tried if not each.is_nccl or each.name == best.name]
    with ThreadPoolExecutor(len(groups)) as pool:
        return list(pool.map(lambda group: _measured(group, tried, setting), groups))


def choose_all_reduce(vllm_config: "VllmConfig") -> None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    setting, size = _setting(), parallel.tensor_parallel_size
    if size == 1 or not current_platform.is_cuda() or not _launches_workers(parallel):
        return
    if setting == "off":
        _set_unmeasured(model, f"not measured, since {SETTING}=off")
        return
    if obstacle := _obstacle(parallel):
        logger.info("All-reduces are not measured, since %s.", obstacle)
        _set_unmeasured(model, f"not measured, since {obstacle}")
        return
    if (devices := _devices(parallel)) is None:
        return
    hidden, dtype = model.get_hidden_size(), str(model.dtype).removeprefix("torch.")
    groups = [
        Group(tuple(devices[first : first + size]), hidden, dtype)
        for first in range(0, len(devices), size)
    ]
    if any(map(_has_nvlink, groups)):
        logger.info("All-reduces are not measured, since NVLink joins the GPUs.")
        _set_unmeasured(model, "not measured, since NVLink joins the GPUs")
        return
    allowed = _allowed(groups[0], parallel, setting)
    measured = _measure_groups(groups, allowed, setting)
    if not (measured and all(each.nccl for each in measured)):
        logger.warning("NCCL failed its check. `vllm gguf doctor` looks for the cause.")
        _set_unmeasured(model, "NCCL failed its check", is_fallback=True)
        return
    best = measured[0].nccl
    assert best is not None
    excluded = tuple(
        each.name
        for each in candidates.CANDIDATES
        if not (each.is_nccl or each in allowed) and each.collective.fits(groups[0])
    )
    by_group = list(zip(groups, measured, strict=True))
    choice = Choice(best.environment, by_group, excluded)
    model.gguf_all_reduce = choice  # type: ignore[attr-defined]
    if settings := " ".join(map("=".join, choice.environment.items())):
        logger.info("The workers get %s.", settings)
