# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Release 26bd8eb's all-reduce cache and doctor report still load without loss.

`all_reduce_samples.py` wrote the samples.
"""

import dataclasses
import json
from pathlib import Path

from tests.compatibility.all_reduce_samples import MEASUREMENTS, get_cache_path
from vllm.distributed.collectives import cache
from vllm.entrypoints.cli.gguf.doctor import diagnosis, saved

SAMPLES = Path(__file__).with_name("26bd8eb")
(CACHE_FILE,) = (SAMPLES / "all-reduce").iterdir()
REPORT_FILE = SAMPLES / "doctor.json"


def test_cache_file_from_release_loads_all_fields():
    assert cache.read(CACHE_FILE) == MEASUREMENTS


def test_cache_file_from_release_is_not_selected_for_same_node(tmp_path):
    """Its verdicts are from a check that rejected -0 and missed the summation order."""
    assert get_cache_path(tmp_path).name != CACHE_FILE.name


def test_doctor_report_from_release_loads_all_fields():
    record = dataclasses.asdict(saved.load(REPORT_FILE))
    stored = json.loads(REPORT_FILE.read_text())["record"]
    assert json.loads(json.dumps(record)) == stored


def test_doctor_report_from_release_has_wrong_sums_as_problem():
    findings = diagnosis.report(saved.load(REPORT_FILE))["findings"]
    statuses = {
        finding["text"].partition(" failed: ")[0]: finding["status"]
        for finding in findings
        if " failed: " in finding["text"]
    }
    assert statuses == {"nccl-p2p-8": "problem", "b12x-oneshot-norm": "note"}
