# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Divides a machine's cores among the ranks that have experts on it."""

from collections.abc import Sequence

from vllm.kernels.gguf.hand_over import MAX_TEAMS, Team
from vllm.transformers_utils.gguf.planning.sharding import share
from vllm.utils.cpu_resource_utils import LogicalCPUInfo

_Core = list[int]
"""Its logical CPUs."""


def _cores_by_node(cpus: Sequence[LogicalCPUInfo]) -> dict[int, list[_Core]]:
    nodes: dict[int, dict[int, _Core]] = {}
    for cpu in sorted(cpus, key=lambda cpu: (cpu.numa_node, cpu.id)):
        cores = nodes.setdefault(cpu.numa_node, {})
        cores.setdefault(cpu.physical_core, []).append(cpu.id)
    return {node: list(cores.values()) for node, cores in nodes.items()}


def _places(
    nodes: dict[int, list[_Core]], rank: int, ranks: int
) -> list[tuple[int, list[_Core]]]:
    """Whole nodes if there are enough, and otherwise a part of one."""
    listed = list(nodes.items())
    if ranks <= len(listed):
        return [listed[i] for i in share(len(listed), rank, ranks)][:MAX_TEAMS]
    index = rank * len(listed) // ranks
    node, cores = listed[index]
    sharing = [other for other in range(ranks) if other * len(listed) // ranks == index]
    mine = share(len(cores), sharing.index(rank), len(sharing))
    return [(node, [cores[i] for i in mine] or cores)]


def default_threads(cpus: Sequence[LogicalCPUInfo], usable: int, workers: int) -> int:
    """One for each core, as far as `usable` CPUs leave one to each other process.

    Those are the workers, the engine and the API server. A thread that had to wait for
    its core would hold up the whole layer.
    """
    cores = sum(map(len, _cores_by_node(cpus).values()))
    return max(1, min(cores, usable - workers - 2))


def teams_of(
    cpus: Sequence[LogicalCPUInfo], threads: int, rank: int, ranks: int
) -> list[Team]:
    """A rank's teams, if all ranks have `threads` between them. None is empty."""
    nodes = _cores_by_node(cpus)
    all_cores, teams = sum(map(len, nodes.values())), []
    for node, cores in _places(nodes, rank, ranks):
        count = max(1, threads * len(cores) // all_cores)
        # Two threads share a core only if they must.
        used = cores if count > len(cores) else [core[:1] for core in cores]
        teams.append(Team(node, tuple(cpu for core in used for cpu in core), count))
    return teams
