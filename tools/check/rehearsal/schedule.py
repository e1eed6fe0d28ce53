# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The dependency graph of launches, and the order in which the simulator runs them.

A race is a pair of launches that no wait orders. Issue order hides it, and no single
order exposes both a consumer that starts early and a producer that finishes late. So
each side stream has a priority, which callers alternate between EARLY and LATE.
"""

import enum
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

Kernel = Callable[[], object]

_issue_counter = itertools.count()


class Priority(enum.IntEnum):
    """Of the launches whose dependencies are complete, the lowest value runs first."""

    EARLY = 0
    MAIN = 1
    LATE = 2


@dataclass(eq=False, slots=True)
class Launch:
    kernel: Kernel
    stream: Hashable
    dependencies: tuple["Launch", ...] = field(repr=False)
    """The stream's previous launch, and those of the events it has waited for since."""
    call_site: str
    index: int = field(default_factory=_issue_counter.__next__)

    def run(self) -> None:
        try:
            self.kernel()
        except Exception as error:
            error.add_note(f"This launch was issued at {self.call_site}.")
            raise

    def release(self) -> None:
        """Drops the arguments and dependencies of a launch that will not run again."""
        self.kernel, self.dependencies = object, ()


def find_required(
    targets: Iterable[Launch], pending: Collection[Launch]
) -> set[Launch]:
    """Returns the launches of `pending` that are `targets` or their dependencies."""
    required, stack = set[Launch](), list(targets)
    while stack:
        if (launch := stack.pop()) in pending and launch not in required:
            required.add(launch)
            stack += launch.dependencies
    return required


def order_launches(
    pending: Collection[Launch],
    targets: Iterable[Launch],
    priorities: Mapping[Hashable, Priority],
) -> list[Launch]:
    """Returns the launches to run, in order, so that all `targets` complete.

    Of the launches that `targets` do not require, only those of EARLY streams run.
    """
    required = find_required(targets, pending)
    blocker_counts: dict[Launch, int] = {}
    dependents = defaultdict[Launch, list[Launch]](list)
    ready: list[tuple[Priority, int, Launch]] = []

    def mark_ready(launch: Launch) -> None:
        priority = priorities[launch.stream]
        if launch in required or priority is Priority.EARLY:
            heapq.heappush(ready, (priority, launch.index, launch))

    for launch in pending:
        blockers = {each for each in launch.dependencies if each in pending}
        blocker_counts[launch] = len(blockers)
        for blocker in blockers:
            dependents[blocker].append(launch)
        if not blockers:
            mark_ready(launch)
    order = []
    while ready:
        order.append(launch := heapq.heappop(ready)[2])
        for dependent in dependents[launch]:
            blocker_counts[dependent] -= 1
            if not blocker_counts[dependent]:
                mark_ready(dependent)
    return order
