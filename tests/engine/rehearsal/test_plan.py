# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm gguf plan` against the engine on faked cards."""

import json
import os
import subprocess
import sys

import pytest

from tests import ordinary
from tests.engine.rehearsal import allocations
from tests.engine.rehearsal.conftest import SITE
from tests.models import path_of, rewrite
from tests.planning import plan

pytestmark = pytest.mark.slow

MTP = "-sc.method=mtp -sc.num_speculative_tokens=2"
CACHE = "--enforce-eager --kv-cache-memory-bytes 50M"


@pytest.fixture
def check(rehearse):
    def check(file, flags):
        options = f"{CACHE} {flags}".split()
        launch = rehearse(file, *options, *allocations.OPTIONS, **allocations.ENV)
        with launch as server:
            server.wait_until_ready()
            report, workers = allocations.check_against_plan(server, file, *options)
        tokens = {worker["cache tokens"] for worker in workers}
        assert tokens == {report["cache_tokens_per_replica"]}

    return check


@pytest.mark.parametrize(
    "name, flags",
    [
        ("glm5", f"-tp 2 --kv-cache-dtype fp8 {MTP} --block-size 32"),
        ("glm52", "-pp 2 --cpu-offload-gb 0.001 --spec-method ngram --spec-tokens 2"),
        ("glm5", "-tp 2 -dp 2 -ep"),
        ("deepseek_v32", "-dp 2 --dtype float32"),
        ("glm5", "-tp 2 --enable-lora --max-loras 2 --max-lora-rank 8"),
        ("glm5", "-tp 2 -dcp 2"),
    ],
    ids=["fp8-mtp", "pp-offload-ngram", "dp-ep", "dp-float32", "lora", "dcp"],
)
def test_plan_counts_what_is_allocated(check, name, flags):
    check(path_of(name), flags)


def test_with_a_second_file_as_the_draft(check, tmp_path):
    draft = rewrite("glm52", tmp_path / "draft.gguf")
    check(path_of("glm5"), f"--spec-model {draft} --spec-tokens 2")


def test_with_ordinary_attention(check, tmp_path):
    file = ordinary.convert("qwen3", tmp_path / "m.gguf")
    check(file, "--dtype float16 --max-model-len 512")


SETTLE = """
import json, sys
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.gguf import GGUFError
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
for flags in sys.argv[2:]:
    args = parser.parse_args(["--model", sys.argv[1], *flags.split()])
    try:
        engine = EngineArgs.from_cli_args(args)
        batch = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
        batch = batch.scheduler_config
        settled = [batch.max_num_batched_tokens, batch.max_num_seqs]
    except (GGUFError, ValueError):
        settled = None
    print("SETTLED", json.dumps(settled))
"""
TRIED = [
    "",
    "--performance-mode throughput",
    "--max-num-seqs 2 --max-model-len 1k",
    "--max-num-batched-tokens 300",
    "--no-enable-chunked-prefill --max-model-len 20K",
    "--no-enable-chunked-prefill --max-model-len 20K --max-num-batched-tokens 8K",
    "--max-num-batched-tokens 300 --max-num-seqs 301",
    f"--max-num-batched-tokens 2 {MTP}",
    "--spec-method mtp --spec-tokens 1",
    "--spec-method ngram",
    "--spec-tokens 2",
    "--kv-cache-dtype fp8_e5m2",
    "--kv-cache-dtype fp8_e4m3",
    "--kv-cache-dtype fp8_ds_mla",
    "-pcp 2",
    "-dp 3",
    "-dp 3 -ep",
    "-tp 4 -dp 3 -ep",
    "-tp 2 -dcp 4",
    "--enable-dbo",
    "--enable-dbo -tp 2",
    "--enable-dbo -tp 2 -pp 2",
    "--enable-dbo -tp 2 -dp 2",
    "--enable-dbo -tp 2 -ep",
    "--enable-dbo -tp 2 --cpu-offload-gb 1",
    "--enable-dbo -tp 2 --enable-lora",
    "--enable-lora --dtype float32",
    "--enable-lora -tp 2 -dp 2 -ep",
]


def batch_by_plan(flags):
    """From two buffers of the fixture, whose top-k is 32 and vocabulary 709."""
    try:
        parts = plan(path_of("glm5"), flags)["working_bytes_by_part"]
    except SystemExit:
        return None
    top_k = 4 * 32 * (2 if "mtp" in flags else 1)
    return [parts["top-k"] // top_k, parts["penalty counts"] // (4 * 709)]


def test_plan_settles_and_refuses_as_serve_does():
    command = [sys.executable, "-c", SETTLE, path_of("glm5"), *TRIED]
    output = subprocess.check_output(command, env=os.environ | SITE, text=True)
    lines = [line for line in output.splitlines() if line.startswith("SETTLED ")]
    served = [json.loads(line.removeprefix("SETTLED ")) for line in lines]
    planned = {flags: batch_by_plan(flags) for flags in TRIED}
    assert planned == dict(zip(TRIED, served, strict=True))
