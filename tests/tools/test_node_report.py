# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`make node-report`: its arithmetic, its refusals, and whole runs."""

import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

from benchmarks.node import __main__ as command
from benchmarks.node import answers, checks, report, speed
from benchmarks.node.references import REFERENCES, Reference
from benchmarks.node.results import MTP, PLAIN, Outcome, Point, Results, Status
from benchmarks.node.run import Run, Trial
from tests.models import EXAMPLE, ROOT, path_of
from tools.check.server import Remote, free_port, serve
from vllm.entrypoints.cli.gguf.plan import projection
from vllm.kernels.common.backend_status import BackendRecord

NODE = {"gpus": ["NVIDIA RTX PRO 6000 Blackwell"] * 8, "layers": 78}
LITTLE = "--contexts 16 64 --concurrency 1 2 --tokens 8 --rounds 2 --needle 0"


def new_run(folder, **facts):
    facts = {"model": "m", "rehearsal": False, "commands": []} | facts
    return Run(checks.Node(folder, {}), Results(facts))


def statuses(folder):
    return {name: step.status for name, step in Results.load(folder).steps.items()}


def test_decode_counts_only_while_every_stream_decodes():
    assert speed.decode_rate([[1, 2, 3, 4, 5], [3, 4, 4, 5, 9]]) == 5 / 2
    assert speed.decode_rate([[1, 2], [3, 4]]) is None


def test_report_shows_the_projection_and_baseline(tmp_path, monkeypatch):
    for key, rates in {
        ("decode", PLAIN, 1, 2048): (161, 95),
        ("decode", MTP, 1, 2048): (244, 144),
        ("decode", PLAIN, 32, 2048): (860, 956),
    }.items():
        monkeypatch.setitem(REFERENCES, key, Reference(*rates))
    run = new_run(tmp_path, **NODE)
    run.results.points = {
        PLAIN: [
            Point(1, 2048, [7000], [150, 120, 130]),
            Point(32, 2048, obstacle="why"),
        ],
        MTP: [Point(1, 2048, [6000], [183], tokens_per_step=2.5)],
    }
    report.write(run.results, tmp_path)
    text = (tmp_path / report.FILE).read_text()
    assert "| 2,048 | 1 | **130** (120 to 150) | 161 | 81% | 95 |" in text
    assert "| 2,048 | 1 | **183** | 244 | 75% | 144 | 2.50 |" in text
    assert "| 32 | Not measured: why | 860 |  | 956 |" in text
    assert "not known to have" not in text
    for name in re.findall(r"\]\((\w+\.png)\)", text):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert Results.load(tmp_path) == run.results
    run.results.facts["gpus"] = NODE["gpus"][:4]
    report.write(run.results, tmp_path)
    assert "not known to have" in (tmp_path / report.FILE).read_text()


def test_projection_adds_all_reduces_to_the_measured_steps(monkeypatch):
    monkeypatch.setattr(projection, "DECODE_STEP_MS", {1: 7.645, 3: 9.34, 32: 24.935})
    assert projection.project_decode_rate(1) == 100  # 157 all-reduces of 15 µs
    assert projection.project_decode_rate(32) == 1000  # and of 45 µs
    assert projection.project_mtp_rate() == 200
    for step_ms, expected in ((1024, 8000), (100, 11_000)):  # then bound by the links
        monkeypatch.setattr(projection, "PREFILL_STEP_MS", step_ms)
        assert projection.project_prefill_rate() == expected


def test_docs_show_the_measured_steps_and_the_references():
    docs = (ROOT / "docs/performance.md").read_text()
    for batch_size, step_ms in projection.DECODE_STEP_MS.items():
        assert f"| Decode, batch size {batch_size} | {step_ms:g} |" in docs
    assert f"| Prefill of 8,192 tokens | {projection.PREFILL_STEP_MS:g} |" in docs
    for reference in REFERENCES.values():
        assert f" {reference.projected:,} | {reference.baseline:,}" in docs


@pytest.mark.parametrize(
    "records, status, text",
    [
        ([], "incomplete", "no vllm:gguf_backend_info"),
        ([BackendRecord("moe", "triton", "by choice")], "passed", "| by choice |"),
        (
            [BackendRecord("moe", "triton", "a mismatch", True, "decode")],
            "FAILED",
            "| moe | decode | triton | a mismatch |",
        ),
    ],
)
def test_backends_step_fails_only_on_a_fallback(tmp_path, records, status, text):
    server = mock.Mock(get_backends=lambda: records)
    run = new_run(tmp_path)
    assert run.step("Backends", lambda: checks.check_backends(server)) == status
    assert text in (tmp_path / report.FILE).read_text()


def test_a_failed_step_is_reported_and_the_next_runs(tmp_path):
    run = new_run(tmp_path)
    run.running(Remote(f"http://127.0.0.1:{free_port()}"), None)
    run.step(f"Answers {PLAIN}", lambda: 1 / 0)
    run.step("Last", lambda: Outcome(Status.PASSED, "a | b"))
    assert list(statuses(tmp_path).values()) == ["FAILED", "FAILED", "passed"]
    text = (tmp_path / report.FILE).read_text()
    assert "Connection refused" in text and "a \\| b" in text
    assert "Trust no speed" in text


class Reader:
    """A model whose tokens are characters, and that sees the last `window` of them."""

    def __init__(self, window):
        self.window = window

    def get(self, route):
        return json.dumps({"data": [{"max_model_len": 20_000}]})

    def post(self, route, prompt="", tokens=(), messages=(), **unused):
        if route == "/detokenize":
            return {"prompt": "".join(map(chr, tokens))}
        text = messages[0]["content"] if messages else prompt
        if route == "/tokenize":
            return {"tokens": list(map(ord, text)), "count": len(text)}
        found = re.search(r"number is (\d+)|France", text[-self.window :])
        answer = found and (found[1] or "It is PARIS.")
        return {"choices": [{"message": {"content": answer}}]}


@pytest.mark.parametrize(
    "window, needle, status",
    [(9000, 8192, "passed"), (2048, 8192, "FAILED"), (2048, 19_000, "incomplete")],
)
def test_a_model_that_loses_its_early_context_fails(window, needle, status):
    questions = answers.read(answers.QUESTIONS)[:1]
    assert answers.check(Reader(window), questions, needle).status == status


def test_questions_as_people_save_them(tmp_path):
    (path := tmp_path / "q.txt").write_bytes(
        b"\xef\xbb\xbfA?\r\nb \r\n \r\n\r\nC?\r\nd"
    )
    assert [question[:2] for question in answers.read(path)] == [
        ("A?", "b"),
        ("C?", "d"),
    ]


@pytest.mark.parametrize(
    "words, complaint",
    [
        ("", "name a --model"),
        ("--url 127.0.0.1:8000", "must start with http"),
        ("--url http://127.0.0.1:1 -dcp 8", "-dcp is for `vllm serve`"),
        ("--model m --speculative-config {}", "name its --url"),
        ("--model m --add", "needs the earlier report's folder"),
        ("--model m --rounds 0", "0 is not positive"),
        ("--model m --questions README.md", "is not two lines"),
        ("--model m --output {old}", "has a report"),
        ("--model other --output {old} --add", "another model"),
        ("--model m --output {old}/none --add", "holds no earlier results"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, words, complaint):
    report.write(new_run(tmp_path).results, tmp_path)
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(command.signal, "signal", lambda *unused: None)
    monkeypatch.setattr(
        sys, "argv", ["", *words.replace("{old}", str(tmp_path)).split()]
    )
    with pytest.raises(SystemExit) as stop:
        command.main()
    assert complaint in f"{stop.value} {capsys.readouterr().err}"
    assert Results.load(tmp_path).facts["commands"] == []


def test_a_running_server_is_measured_as_it_is(tmp_path):
    options = "--max-model-len", 512, "--num-gpu-blocks-override", 1024 // 16
    options += "--block-size", 16, "--api-key", "key"
    trial = Trial(
        answers.read(checks.DIALOGUES)[:3], 0, speed.Grid([1, 4], [32, 256, 512], 8, 2)
    )
    with serve(EXAMPLE, *options) as server:
        new_run(tmp_path).running(Remote(server.url), trial)
        assert "VLLM_API_KEY" in (tmp_path / report.FILE).read_text()
        new_run(tmp_path).running(client := Remote(server.url, "key"), trial)
        assert server.metric("prefix_cache_hits_total") < 256  # only the questions'
        wrong = answers.check(client, answers.read(answers.QUESTIONS)[:1], 0)
    assert wrong.status == Status.FAILED
    assert statuses(tmp_path) == {
        "The running server": "passed",
        f"Load {PLAIN}": "skipped",
        f"Backends {PLAIN}": "passed",
        f"Answers {PLAIN}": "passed",
        f"Speed {PLAIN}": "passed",
        f"Speed {MTP}": "skipped",
    }
    points = Results.load(tmp_path).points[PLAIN]
    assert [len(point.prefill) for point in points] == [2, 2, 2, 0, 0, 0]
    assert points[3].obstacle == "the cache holds 1,024 tokens"
    assert points[4].obstacle == "the context ends at 512"


def make(folder, words, **variables):
    variables["ARGS"] = (
        f"{LITTLE} --questions {checks.DIALOGUES} --output {folder} {words}"
    )
    arguments = [f"{name}={value}" for name, value in variables.items()]
    # `make test-slow` has installed, and a second install would disturb other tests.
    command = ["make", "--old-file=install", "node-report", "DEPLOYED=", *arguments]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


def finish(process):
    print(process.communicate()[0])
    return process.returncode


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "--rehearse -tp 2"], ids=["cpu", "rehearsal"])
def test_from_end_to_end(tmp_path, words):
    finish(make(tmp_path, words, MODEL=EXAMPLE))
    found = statuses(tmp_path)
    del found["The doctor"]  # which judges this machine
    assert len(found) == 12 and set(found.values()) == {"passed"}, found
    results = Results.load(tmp_path)
    assert all(p.median("decode") for each in results.points.values() for p in each)
    assert all(point.tokens_per_step > 1 for point in results.points[MTP])
    text = (tmp_path / report.FILE).read_text()
    assert "decode.png" in text and ("faked cards" in text) == bool(words)
    if words:
        assert len(results.facts["gpus"]) == 8 and "| moe |" in text
        assert "tensor_parallel_size=2" in (tmp_path / "example.log").read_text()


@pytest.mark.slow
def test_two_running_servers_fill_one_report(tmp_path):
    drafts = '{"method": "mtp", "num_speculative_tokens": 2}'
    for options, words in (((), ""), (("--speculative-config", drafts), "--add")):
        with serve(EXAMPLE, *options) as server:
            process = make(tmp_path, f"--steps plain mtp {words}", URL=server.url)
            assert finish(process) == 0 and server.process.poll() is None
    found = statuses(tmp_path)
    assert found[f"Speed {PLAIN}"] == found[f"Speed {MTP}"] == "passed"


@pytest.mark.slow
def test_it_goes_on_past_wrong_answers_and_a_failed_start(tmp_path):
    """The fixture's weights are random, and MTP has no pipeline without async steps."""
    words = "--steps plain mtp -pp 2 --no-async-scheduling --max-model-len 256"
    assert finish(make(tmp_path, words, MODEL=path_of("glm5")))
    found = statuses(tmp_path)
    assert (found[f"Answers {PLAIN}"], found[f"Speed {PLAIN}"]) == ("FAILED", "passed")
    assert (found[f"Load {MTP}"], found[f"Speed {MTP}"]) == ("FAILED", "skipped")
    assert "Drop --no-async" in Results.load(tmp_path).steps[f"Load {MTP}"].summary


@pytest.mark.slow
def test_a_signal_ends_its_server_and_keeps_the_report(tmp_path):
    process = make(tmp_path, "--steps plain --rounds 9999", MODEL=EXAMPLE)
    next(line for line in process.stdout if line.startswith("Speed"))
    family = psutil.Process(process.pid).children(recursive=True)
    next(p for p in family if Path(p.cmdline()[0]).name == "python3").terminate()
    assert finish(process) and len(family) > 2
    assert not psutil.wait_procs(family, timeout=10)[1]
    assert statuses(tmp_path)[f"Answers {PLAIN}"] == "passed"
    assert (tmp_path / "without-mtp.log").exists()
