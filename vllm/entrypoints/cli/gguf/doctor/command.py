# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Check this node's driver, PCIe links, peer access and all-reduces. Needs no model."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from vllm.entrypoints.cli.gguf.doctor import diagnosis, reading, saved
from vllm.entrypoints.cli.gguf.doctor.record import Record

_HAS_PROBLEMS, _IS_INCOMPLETE = 1, 3  # argparse has taken 2


def _seconds(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 3600:
        raise argparse.ArgumentTypeError("give a whole number from 1 to 3600")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Exits with {_HAS_PROBLEMS} if it finds a problem, and with {_IS_INCOMPLETE} "
        "if it finds none but could not check everything."
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--seconds",
        type=_seconds,
        default=60,
        help="the time for measuring all-reduces (default: %(default)s)",
    )
    add("--no-measure", action="store_true", help="run nothing on the GPUs")
    add(
        "--record",
        type=Path,
        metavar="FILE",
        help="judge the saved output of --json, in place of this machine",
    )


@contextlib.contextmanager
def _logs_to_stderr() -> Iterator[None]:
    """NCCL and vLLM log to the standard output, which is for the report."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(output, 1)
        os.close(output)


def _examine(seconds: int | None) -> Record:
    node = reading.read_node()
    group = node.group
    if not seconds or len(group) < 2 or any(card.is_busy for card in group):
        return Record(node, None)

    from vllm.distributed.collectives.measuring import measure
    from vllm.distributed.collectives.results import Group

    print(f"Measuring all-reduces for up to {seconds} s ...", file=sys.stderr)
    with reading.watching_links(group) as highest:
        measurements = measure(Group(devices=tuple(range(len(group)))), seconds)
    # By now CUDA has loaded nvidia_uvm, and a card that cannot bear load has shown it.
    node = reading.read_node()
    had_load = measurements.nccl is not None
    return Record(reading.under_load(node, highest if had_load else {}), measurements)


def run(args: argparse.Namespace) -> None:
    with _logs_to_stderr():
        if args.record:
            record = saved.load(args.record)
        else:
            record = _examine(None if args.no_measure else args.seconds)
    report = diagnosis.report(record)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(diagnosis.as_text(report, record))
    if not report["ok"]:
        sys.exit(_HAS_PROBLEMS if report["problems"] else _IS_INCOMPLETE)
