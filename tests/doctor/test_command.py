# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the command prints, its saved records, and what it leaves alone."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.doctor.machine import Machine, on_root_ports
from vllm.distributed.collectives import measuring
from vllm.distributed.collectives.measuring import measure
from vllm.distributed.collectives.results import Trial


@pytest.fixture
def sick(doctor):
    tuned = doctor.trial("nccl-p2p", 9, 90, environment={"NCCL_P2P_LEVEL": "SYS"})
    doctor.trials += [tuned, Trial("flashinfer", failure="it said \x1b[2J")]
    doctor.trials.append(doctor.trial("b12x-oneshot", us=350))
    doctor.install(Machine(on_root_ports((0, 16)), iommu="DMA", is_root=False))
    return doctor


def test_each_problem_has_its_remedy_and_the_settings_follow(sick):
    text = sick.text()
    parts = (
        *("unchecked  ACS", "PROBLEM    IOMMU", "Remedy: Add `iommu=pt`"),
        *("PROBLEM    ForceP2P", "| sudo tee", "µs for tokens", "Settings for"),
        *("NCCL_P2P_LEVEL=SYS", "2 problems found. 1 point could not be checked."),
    )
    places = [text.index(part) for part in parts]
    assert places == sorted(places) and sick.status == 1
    assert "\x1b" not in text


def test_a_saved_record_is_judged_alike_elsewhere(sick, tmp_path):
    text, saved = sick.text(), sick.text("--json")
    (path := tmp_path / "node.json").write_text(saved)
    sick.install(Machine([]))
    assert sick.text("--record", path) == text
    assert sick.text("--record", path, "--json") == saved and sick.status == 1


@pytest.mark.parametrize(
    "old, new, cause",
    [
        (None, None, "No such file"),
        ("{", "", "not the doctor's report"),
        ('"record"', '"other"', "holds no record"),
        ('"width": 16', '"width": "wide"', "Node.cards.0.links.0.width"),
        ('"1": 23.0', '"1": 0', "times of nccl are impossible"),
    ],
)
def test_a_faulty_record(sick, tmp_path, old, new, cause):
    path = tmp_path / "node.json"
    if old:
        path.write_text(sick.text("--json").replace(old, new, 1))
    report = sick(None, "--record", path).report
    assert not report["ok"] and cause in report["error"] and cause in sick.status


@pytest.mark.parametrize(
    "options", ["--seconds 0", "--seconds x", "--record x --no-measure"]
)
def test_a_faulty_option(sick, options):
    assert not sick.text(*options.split()) and sick.status == 2


def test_logs_stay_out_of_the_json(sick):
    sick.while_measuring = lambda: os.write(1, b"NCCL INFO Bootstrap\n")
    assert sick(None).report["problems"] == 2


@pytest.mark.slow
def test_the_real_measuring_on_cards_that_are_not_there(sick, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("This machine has such cards.")
    monkeypatch.setattr(measuring, "measure", measure)
    assert "nccl failed" in sick(None, "--seconds", 600).problems["all-reduce"]


def test_it_changes_nothing(sick):
    def state():
        files = {p: p.is_file() and p.read_bytes() for p in sick.root.rglob("*")}
        return files, dict(os.environ)

    before = state()
    assert sick(None).status == 1 and state() == before


ON_THIS_MACHINE = """
import sys
from vllm.entrypoints.cli.main import main
try:
    main()
finally:
    assert not {"vllm.distributed", "vllm.platforms.cuda"} & set(sys.modules)
"""


def test_the_real_command_needs_no_working_platform():
    command = [sys.executable, "-P", "-c", ON_THIS_MACHINE, "gguf", "doctor", "--json"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert json.loads(result.stdout)["problems"] == 1
