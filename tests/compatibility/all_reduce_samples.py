# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes samples of the all-reduce cache and of a doctor report.

In an installed checkout of release 26bd8eb:

    PYTHONPATH=. .venv/bin/python /path/to/all_reduce_samples.py OUTPUT_DIRECTORY

The times and the machine are synthetic. The failure messages are that release's.
"""

import contextlib
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.collectives.made_up import FLASHINFER, NCCL, ONE_SHOT, P2P, RING, TUNED
from tests.doctor.machine import GIB, Machine, disk_usage, on_root_ports
from vllm.distributed.collectives import cache, candidates, measuring
from vllm.distributed.collectives.results import NO_TIME, Group, Measurements, Trial
from vllm.entrypoints.cli.gguf import run_early
from vllm.entrypoints.cli.gguf.doctor import reading
from vllm.third_party import pynvml

MEASUREMENTS = Measurements(
    (
        NCCL,
        TUNED,
        Trial("nccl-p2p-8", {}, "its sums of 64 tokens are wrong in a graph", P2P),
        Trial("nccl-p2p-16", {}, "it hung for 20 s", P2P, hung=True),
        Trial("nccl-no-p2p", failure=NO_TIME),
        FLASHINFER,
        ONE_SHOT,
        Trial("b12x-oneshot-norm", {}, "its sums of 2 tokens differ between ranks"),
        RING,
    )
)


def get_cache_path(cache_root):
    """The cache file of an 8-GPU group, independent of this machine."""
    with (
        mock.patch.dict(os.environ, {"VLLM_CACHE_ROOT": str(cache_root)}, clear=True),
        mock.patch.object(cache, "_MACHINE", []),
        mock.patch.object(cache, "_LIBRARIES", ()),
    ):
        return cache.path_for(Group(tuple(range(8))), candidates.CANDIDATES[:2])


def write_doctor_report(path, machine_root):
    machine = Machine(on_root_ports(range(0, 128, 16)), registry="Other=0x1")
    machine.write(machine_root)
    with (
        mock.patch.dict(os.environ, {"NCCL_DEBUG": "WARN"}, clear=True),
        mock.patch.object(reading, "_ROOT", machine_root),
        mock.patch.object(shutil, "disk_usage", disk_usage(64 * GIB)),
        mock.patch.object(pynvml, "_LoadNvmlLibrary", lambda: None),
        mock.patch.object(pynvml, "_nvmlGetFunctionPointer", machine.function),
        mock.patch.object(measuring, "measure", lambda *_: MEASUREMENTS),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        run_early(["gguf", "doctor", "--json"])
    path.write_text(output.getvalue())


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as directory:
        name = get_cache_path(directory).name
        cache.write(output_directory / "all-reduce" / name, MEASUREMENTS)
        write_doctor_report(output_directory / "doctor.json", Path(directory))
