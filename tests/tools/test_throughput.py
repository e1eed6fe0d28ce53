# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The arithmetic of the throughput benchmark, and that it runs."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.serving import throughput
from benchmarks.serving.comparison import idle, ours, peer, results
from benchmarks.serving.comparison.workloads import FIGURES, Workload
from tests.models import EXAMPLE, ROOT, path_of

# It takes llama-batched-bench's place. Flash attention speeds up only its decode.
PEER = """
import argparse, json
parser = argparse.ArgumentParser()
for flag in ("-npl", "-npp", "-ntg", "-c"):
    parser.add_argument(flag, type=int)
parser.add_argument("--flash-attn")
args, _ = parser.parse_known_args()
if args.npl * (args.npp + args.ntg) <= args.c:
    pp, tg = (10, 4) if args.flash_attn == "on" else (20, 2)
    print(json.dumps({"n_kv_max": args.c, "speed_pp": pp, "speed_tg": tg}))
"""


@pytest.fixture
def peer_binary(tmp_path):
    (path := tmp_path / "peer").write_text(f"#!{sys.executable}{PEER}")
    path.chmod(0o755)
    return path


def test_decode_counts_only_tokens_after_the_last_prefill():
    assert ours.rates([[1, 2, 3, 4], [2, 3, 4, 6]], prompt=50) == (50, 5 / 4)


def test_prompts_are_those_of_the_c_library(tmp_path):
    source = 'main(){for(int i=0;i<22;i++)__builtin_printf("%d ",rand()%709);}'
    command = ["cc", "-std=gnu99", "-w", "-x", "c", "-", "-o", tmp_path / "rand"]
    subprocess.run(command, input=source, text=True, check=True)
    ids = list(map(int, subprocess.check_output([tmp_path / "rand"]).split()))
    assert Workload(2, 3, 1).prompts(709) == [ids[16:19], ids[19:]]


def test_the_peer_gets_its_best_setting_for_each_figure(peer_binary):
    work = {Workload(16, 250, 9, "prefill", "decode"): ("on", "off")}
    figures = peer.measure(peer_binary, "model.gguf", [], work)
    assert (figures["prefill"], figures["decode"]) == (20, 4)
    with pytest.raises(SystemExit, match="false --model model.gguf .* failed"):
        peer.measure("false", "model.gguf", [], work)


@pytest.mark.parametrize("flags", [["--cpu-moe"], ["--n-cpu-moe", 40]])
def test_both_engines_keep_the_same_experts_on_the_host(monkeypatch, flags):
    words = ["", "model.gguf", *flags, "--cpu-moe-threads", 48]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    facts = {"model": {"context": 1 << 20}, "hardware": {"gpus": ["a"], "threads": 64}}
    args, rest = throughput._arguments()
    own, peers = throughput._options(args, facts)
    assert own[-len(flags) :] == peers[-len(flags) :] == flags and not rest
    assert own[own.index("--cpu-moe-threads") + 1] == peers[1] == peers[3] == 48


def test_ratios_are_of_medians(tmp_path):
    rounds = {
        "ours": [{"decode": 9, "long_prefill": 3}, {"decode": 1}, {"decode": 6}],
        "peer": [{"decode": 2, "long_prefill": 6}, {"decode": 4}, {"decode": 40}],
    }
    summary = results.summarize(rounds, 8192)
    assert results.table(summary).splitlines()[2:] == [
        "| Decode, one stream, tokens/s | 6.00 (1.00 to 9.00) | 4.00 (2.00 to 40.00) "
        "| 1.50× |",
        "| Prefill, 8,192 tokens, tokens/s | 3.00 (one run) | 6.00 (one run) | 0.50× |",
    ]
    results.plot(summary, "title", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def busy_in(seconds, monkeypatch):
    """Fakes a machine whose other programs use a core in those seconds. Gives a run."""
    clock = SimpleNamespace(now=0, others=0)

    def sleep(length):
        for _ in range(int(length)):
            clock.others += clock.now in seconds
            clock.now += 1
        return clock.now

    fake = SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(idle, "time", fake)
    monkeypatch.setattr(idle, "seconds_of_others", lambda: clock.others)
    return lambda: sleep(5)


@pytest.mark.parametrize(
    "busy, patience, ended",
    [((), 60, 6), ((0, 1), 60, 8), ((3,), 60, 12), ((3,), 0, 5)],
)
def test_a_disturbed_workload_is_repeated(monkeypatch, busy, patience, ended):
    assert idle.undisturbed(busy_in(busy, monkeypatch), patience) == ended


def test_a_machine_that_stays_busy_gives_no_figure(monkeypatch):
    with pytest.raises(SystemExit, match="busy for 9 s"):
        idle.undisturbed(busy_in(range(99), monkeypatch), 9)


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.slow
def test_a_whole_comparison(peer_binary, tmp_path):
    options = "--rounds", 1, "--long", 600, "--tensor-parallel-size", 2
    other = "--peer", "llama.cpp", "--peer-binary", peer_binary
    run(
        "benchmarks/throughput.py",
        path_of("glm5"),
        *options,
        *other,
        "--output",
        tmp_path,
    )
    found = json.loads((tmp_path / "throughput.json").read_text())
    assert list(found["summary"]) == list(FIGURES)
    assert all(row["ratio"] > 0 for row in found["summary"].values())
    assert found["versions"]["vllm"] and found["hardware"]["cpu"]


@pytest.mark.slow
def test_decode_alone(tmp_path):
    options = "--decode-only", "--rounds", 1, "--output", tmp_path
    run("-m", "benchmarks.serving.throughput", path_of("glm5"), *options)
    found = json.loads((tmp_path / "throughput.json").read_text())
    assert list(found["summary"]) == ["decode", "load", "memory"]


@pytest.mark.slow
def test_the_sweep_with_and_without_mtp(tmp_path):
    sizes = "--input", 8, "--output-tokens", 4, "--requests", 1, "--concurrency", 2
    run("-m", "benchmarks.serving.serving_sweep", EXAMPLE, *sizes, "--output", tmp_path)
    rows = json.loads((tmp_path / "serving.json").read_text())
    assert [(row["mtp"], row["total_output_tokens"]) for row in rows] == [
        (0, 8),
        (2, 8),
    ]
