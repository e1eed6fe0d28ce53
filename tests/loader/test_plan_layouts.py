# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm gguf plan` at GLM-5's true size: what fits, the table, and the remedies."""

import functools
import re

import pytest

from tests import ordinary
from tests.models import ROOT, path_of
from tests.planning import NODE, plan, plan_of_command, printed
from vllm.entrypoints.cli.gguf.plan import model, speeds

DECODE, PREFILL = (f"estimated_{x}_tokens_per_second" for x in ("decode", "prefill"))


@pytest.fixture(scope="module", autouse=True)
def each_header_is_read_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "_resolve", functools.cache(model._resolve))
        yield


@pytest.fixture(scope="module")
def on_the_node(full_glm5):
    return plan(full_glm5, "--gpus 8")


def test_a_divided_cache_holds_1_800_000_tokens(full_glm5):
    report = plan(full_glm5, "-tp 8 -dcp 8")
    assert report["fits"] and report["cache_tokens"] >= 1_800_000


def test_glm_5_fits_on_six_cards(full_glm5):
    report = plan(full_glm5, "-tp 6 --max-model-len 32k")
    assert report["fits"] and report["gpu_count"] == 6


def test_the_whole_context_of_glm_5_2_fits_on_eight_cards(full_glm52):
    report = plan(full_glm52, "-tp 8 -dcp 8")
    assert report["fits"] and report["max_context_tokens"] == 1_048_576
    assert report["working_bytes_by_part"]["RoPE tables"] == 1_048_576 * 64 * 2


def test_the_layouts_of_a_node(on_the_node):
    rows = {row["flags"]: row for row in on_the_node["layouts"]}
    assert {"-tp 8", "-tp 8 -dcp 8", "-tp 4 -pp 2", "-pp 8", "-dp 8 -ep"} <= set(rows)
    assert len(rows) <= 15 and {row["gpu_count"] for row in rows.values()} == {8}
    assert on_the_node["command"] == rows["-tp 8"]["command"]
    best = on_the_node["recommended"]
    for aim, figure in {"latency": DECODE, "capacity": "cache_tokens"}.items():
        assert best[aim] == max(rows.values(), key=lambda row: row[figure] or 0)


def test_each_row_is_what_its_flags_and_its_command_give(full_glm5, on_the_node):
    for row in on_the_node["layouts"]:
        report = plan(full_glm5, row["flags"])
        assert all(report[key] == row[key] for key in row if key != "flags")
    for row in on_the_node["recommended"].values():
        assert plan_of_command(row["command"])["cache_tokens"] == row["cache_tokens"]


def test_a_kind_of_gpu_alone_shows_the_fewest_that_serve(full_glm5):
    report = plan(full_glm5)
    assert (report["fits"], report["gpu_count"]) == (False, 1)
    assert {row["gpu_count"] for row in report["layouts"]} == {6}


def test_gpus_that_cannot_be_one_group_get_another_layout(tmp_path):
    file = ordinary.convert("qwen3", tmp_path / "m.gguf")  # 4 heads, 2 layers
    report = plan(file, "--gpus 6")
    assert report["fits"] and report["gpu_count"] == 6
    assert "--tensor-parallel-size 2 --data-parallel-size 3" in report["command"]


def test_the_printed_table():
    text = printed(path_of("glm5"), f"{NODE} --gpus 2")
    report = plan(path_of("glm5"), "--gpus 2")
    for row in report["layouts"]:
        numbers = f"{row['max_context_tokens']:,} +{row['cache_tokens']:,}"
        assert re.search(f"^{row['flags']} +2 +{numbers}$", text, re.M)
    for aim, row in report["recommended"].items():
        assert f"For {aim}:\n  {row['command']}\n" in text


def test_projections_match_the_docs():
    text = (ROOT / "docs/performance.md").read_text()
    rates = [rate for speed in speeds.PROJECTIONS.values() for rate in speed if rate]
    assert [rate for rate in rates if not re.search(rf" {rate:,} \|", text)] == []


@pytest.mark.parametrize(
    "flags, has_decode, has_prefill",
    [
        ("", True, True),
        ("--mtp 2", True, False),
        ("-dcp 8", False, False),
        ("--no-enable-dbo", True, False),
        ("--max-num-batched-tokens 4K", True, False),
        ("--mtp 3", False, False),
        ("--gpu h200", False, False),
        ("--gpu 95", False, False),
        ("-ep", False, False),
        ("--enforce-eager", False, False),
        ("--cpu-offload-gb 1", False, False),
    ],
)
def test_an_estimate_is_only_for_its_setup(full_glm5, flags, has_decode, has_prefill):
    report = plan(full_glm5, f"-tp 8 {flags}")
    assert (bool(report[DECODE]), bool(report[PREFILL])) == (has_decode, has_prefill)


def test_an_estimate_is_only_for_its_file(full_glm5, full_glm52, monkeypatch):
    assert plan(full_glm52, "-tp 8")[DECODE] is None
    monkeypatch.setitem(speeds._TYPES, "ffn_gate_exps", "Q2_K")
    assert plan(full_glm5, "-tp 8")[DECODE] is None


def test_the_missing_bytes_are_exact(full_glm5):
    flags = "-tp 8 --max-model-len 200k --gpu-memory-utilization 1 --gpu"
    report = plan(full_glm5, f"{flags} 75")
    missing = report["missing_bytes_per_gpu"]
    assert f"lacks {missing / 1e9:.2f} GB for a context of 200,000" in report["advice"]
    for more, fits in ((missing - 1000, False), (missing + 1000, True)):
        assert plan(full_glm5, f"{flags} {75 + more / 2**30}")["fits"] == fits


@pytest.mark.parametrize(
    "flags, expected",
    [
        (
            "--gpu h100 -tp 8 --max-model-len 128K",
            ["--max-model-len", "-dcp 2", "--cpu-offload-gb", "--gpu-memory-util"],
        ),
        ("--gpu rtx-pro-6000 -tp 4", ["-tp ", "--cpu-offload-gb"]),
        ("--gpu 61.5 -tp 8", ["-dcp 8 --gpu-memory-utilization 0.97"]),
        ("--gpu h200 -tp 8 --max-model-len 1M", ["--max-model-len 202752"]),
        ("--gpu h100 -tp 8 --kv-cache-memory-bytes 30G", ["without --kv-cache-memory"]),
    ],
)
def test_each_remedy_fits(full_glm5, flags, expected):
    report, gpu = plan(full_glm5, flags), " ".join(flags.split()[:2])
    assert not report["fits"] and report["command"] is None
    for start in expected:
        assert any(each["flags"].startswith(start) for each in report["remedies"])
    for remedy in report["remedies"]:
        assert plan_of_command(remedy["command"], gpu)["fits"]


def test_the_offload_that_is_advised_is_the_least(full_glm5):
    flags = "-tp 4 --max-model-len 32k"
    name, size = plan(full_glm5, flags)["remedies"][-1]["flags"].split()
    assert name == "--cpu-offload-gb"
    assert not plan(full_glm5, f"{flags} {name} {int(size) - 1}")["fits"]


def test_the_commands_in_the_docs_run(full_glm5):
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", "")
    found = re.findall(r"^vllm gguf plan \S+([^#\n]*)", text, re.M)
    assert len(found) >= 3
    for flags in found:
        report = plan(full_glm5, flags)
        assert report["fits"] or report["remedies"], flags
