# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import json
import os
import shutil

import pytest

from tests.doctor.machine import GIB, disk_usage
from vllm.distributed.collectives import measuring
from vllm.distributed.collectives.results import TOKENS, Measurements, Trial
from vllm.entrypoints.cli.gguf import run_early
from vllm.entrypoints.cli.gguf.doctor import reading
from vllm.platforms import gpu_survey
from vllm.third_party import pynvml


class Doctor:
    """Runs the command on a made-up machine, whose all-reduces give `trials`."""

    def __init__(self, root, monkeypatch, capfd):
        self.root, self.monkeypatch, self.capfd = root, monkeypatch, capfd
        self.trials, self.calls, self.while_measuring = [self.trial()], [], lambda: None

    @staticmethod
    def trial(name="nccl", us=23, rate=38, **options):
        """`us` of latency, and `rate` GB/s of bus bandwidth among eight ranks."""
        times = {n: us + 1.75 * (n - 1) * 12288 / rate / 1e3 for n in TOKENS}
        return Trial(name, times, **options)

    def measure(self, group, seconds):
        self.calls.append((group.devices, seconds))
        self.while_measuring()
        return Measurements(tuple(self.trials))

    def install(self, machine):
        machine.write(self.root)
        self.monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", machine.function)

    def text(self, *arguments):
        self.status = 0
        try:
            assert run_early(["gguf", "doctor", *map(str, arguments)])
        except SystemExit as end:
            self.status = end.code
        return self.capfd.readouterr().out

    def __call__(self, machine, *arguments):
        if machine:
            self.install(machine)
        self.report = json.loads(self.text("--json", *arguments))
        return self

    def found(self, status):
        """All that the findings of this status say, by check."""
        found = {}
        for finding in self.report["findings"]:
            if finding["status"] == status:
                parts = finding["text"], finding["remedy"] or "", *finding["commands"]
                found[finding["check"]] = "\n".join(
                    [found.get(finding["check"], ""), *parts]
                )
        return found

    ok = property(lambda self: self.found("ok"))
    notes = property(lambda self: self.found("note"))
    unchecked = property(lambda self: self.found("unchecked"))
    problems = property(lambda self: self.found("problem"))


@pytest.fixture
def doctor(tmp_path, monkeypatch, capfd):
    doctor = Doctor(tmp_path / "root", monkeypatch, capfd)
    for name in list(os.environ):
        if name.startswith(("NCCL_", "CUDA_", "KUBERNETES_", "VLLM_GGUF_ALL_REDUCE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(doctor.root / "home"))
    monkeypatch.setattr(reading, "_ROOT", doctor.root)
    monkeypatch.setattr(shutil, "disk_usage", disk_usage(64 * GIB))
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(gpu_survey, "has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(measuring, "measure", doctor.measure)
    return doctor
