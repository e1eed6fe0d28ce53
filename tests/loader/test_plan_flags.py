# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm gguf plan` takes the flags of `serve`, and each changes what it counts."""

import argparse
import json
import shlex
from dataclasses import fields, replace
from unittest import mock

import pytest

from tests import ordinary
from tests.models import EXAMPLE, path_of, rewrite
from tests.planning import plan, plan_of_command, printed
from vllm.engine import arg_utils
from vllm.entrypoints.cli.gguf.plan import KNOWN_GPUS, add_arguments
from vllm.entrypoints.cli.gguf.plan.gpus import default_batch
from vllm.entrypoints.cli.gguf.plan.options import Options
from vllm.kernels.sparse_mla.fp8_row import Fp8Row
from vllm.transformers_utils.gguf.planning.footprint import (
    StorageOptions,
    latent_row_bytes,
)
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.kernel_scratch import GATHERED_BYTES

GLM5 = path_of("glm5")
WEIGHTS, TOKENS = "weight_bytes_per_gpu", "cache_tokens"
WORKING, PER_TOKEN = "estimated_working_bytes_per_gpu", "cache_bytes_per_token"
LONGER = json.dumps({"max_position_embeddings": 1 << 20})
# After `-tp 2`: flags, a figure of the report, and whether they raise or lower it.
EFFECTS = [
    ("-tp 4", WEIGHTS, -1),
    ("-pp 2", PER_TOKEN, -1),
    ("-dp 2", TOKENS, +1),
    ("-dp 2 -ep", WEIGHTS, -1),
    ("-dcp 2", PER_TOKEN, -1),
    ("--max-model-len 32k", WORKING, -1),
    ("--gpu-memory-utilization 0.5", TOKENS, -1),
    (f"--hf-overrides '{LONGER}'", "max_context_tokens", +1),
    ("-sc.method=mtp -sc.num_speculative_tokens=1", WEIGHTS, +1),
    ("--spec-method ngram --spec-tokens 3", WORKING, +1),
    ("--dtype float32", PER_TOKEN, +1),
    ("--kv-cache-dtype fp8", PER_TOKEN, -1),
    ("--kv-cache-memory-bytes 1G", TOKENS, -1),
    ("--num-gpu-blocks-override 100", TOKENS, -1),
    ("--block-size 16", WORKING, +1),
    ("--max-num-seqs 16", WORKING, -1),
    ("--max-num-batched-tokens 16K", WORKING, +1),
    ("--performance-mode throughput", WORKING, +1),
    ("--no-enable-chunked-prefill", WORKING, +1),
    ("--cpu-offload-gb 0.001", WEIGHTS, -1),
    ("--cpu-offload-gb 1 --cpu-offload-params experts", WEIGHTS, -1),
    ("--cpu-moe", WEIGHTS, -1),
    ("--n-cpu-moe 2", WEIGHTS, -1),
    ("--enforce-eager", WORKING, -1),
    ("--no-enable-dbo", WORKING, -1),
    ("--enable-lora --max-loras 2 --max-lora-rank 64", WEIGHTS, +1),
]


@pytest.fixture(scope="module")
def serve():
    return arg_utils.EngineArgs.add_cli_args(FlexibleArgumentParser())


@pytest.fixture(scope="module")
def plain():
    return plan(GLM5, "-tp 2")


@pytest.mark.parametrize("flags, figure, sign", EFFECTS)
def test_a_flag_counts_and_is_in_the_command(serve, plain, flags, figure, sign):
    report = plan(GLM5, f"-tp 2 {flags}")
    assert (report[figure] - plain[figure]) * sign > 0
    assert plan_of_command(report["command"]) == report
    printed = serve.parse_args(shlex.split(report["command"])[3:])
    given, unset = serve.parse_args(shlex.split(flags)), serve.parse_args([])
    for name, value in vars(given).items():
        if value != getattr(unset, name) and not name.startswith("spec"):
            assert getattr(printed, name) == value, name


def test_each_option_has_such_a_case(serve):
    given = [vars(serve.parse_args(shlex.split(flags))) for flags, *_ in EFFECTS]
    unset = vars(serve.parse_args([]))
    tried = {name for each in given for name in each if each[name] != unset[name]}
    tried.add("enable_dbo")  # its case gives upstream's default
    assert {f.name for f in fields(Options)} - tried == {"revision", "hf_config_path"}


def test_flags_have_all_the_spellings_of_serve(serve):
    add_arguments(parser := argparse.ArgumentParser(add_help=False))
    ours, theirs = parser._option_string_actions, serve._option_string_actions
    own = {"gpu", "gpus", "host_memory", "mtp"}
    shared = {action.dest for action in parser._actions} - own
    for name in shared:
        spellings = [{f for f in x if x[f].dest == name} for x in (ours, theirs)]
        assert spellings[0] == spellings[1], name


@pytest.mark.parametrize(
    "spellings",
    [
        ["--max-model-len 32000", "--max-model-len 32k", "--max_model_len=32k"],
        ["--max-model-len 32768", "--max-model-len 32K"],
        ["-tp 1", "-tp 1 --max-model-len auto", "-tp 1 --max-model-len -1"],
        [
            "--mtp 2",
            """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""",
            "-sc.method=mtp -sc.num_speculative_tokens 2",
            "--speculative_config.method mtp --spec-tokens 2",
        ],
    ],
)
def test_spellings_agree(spellings):
    first, *others = (plan(GLM5, f"-tp 1 {flags}") for flags in spellings)
    assert all(other == first for other in others)


def test_flags_from_a_file(tmp_path):
    (file := tmp_path / "serve.yaml").write_text("kv-cache-dtype: fp8\nmax-num-seqs: 4")
    given = plan(GLM5, "-tp 2 --kv-cache-dtype fp8 --max-num-seqs 4")
    assert plan(GLM5, f"-tp 2 --config {file}") == given


@pytest.mark.parametrize("name", KNOWN_GPUS)
def test_a_batch_is_as_large_as_upstream_makes_it(name):
    gpu = KNOWN_GPUS[name]
    with mock.patch.object(arg_utils, "current_platform") as platform:
        platform.get_device_total_memory.return_value = gpu.memory_bytes
        platform.get_device_name.return_value = name
        for question in ("is_device_capability", "is_tpu", "is_cpu"):
            getattr(platform, question).return_value = False
        defaults = arg_utils.EngineArgs.get_batch_defaults(1)
    server = UsageContext.OPENAI_API_SERVER
    assert default_batch(gpu) == tuple(each[server] for each in defaults)


@pytest.mark.parametrize("latent", [512, 100])
def test_a_row_of_the_fp8_cache(latent):
    config = {"kv_lora_rank": latent, "qk_rope_head_dim": 64, "index_topk": 8}
    fp8 = replace(StorageOptions(), cache_value_bytes=1)
    assert latent_row_bytes(config, fp8) == Fp8Row(latent, 64).nbytes


def test_a_divided_cache_has_its_own_blocks_and_more_scratch():
    def added_scratch(flags):
        whole, divided = (plan(GLM5, f"-tp 4 -dcp {n} {flags}") for n in (1, 4))
        return divided["scratch_bytes_per_gpu"] - whole["scratch_bytes_per_gpu"]

    assert added_scratch("") == 3.5 * GATHERED_BYTES
    assert added_scratch("--max-num-seqs 3 --max-model-len 2k") == 3.5 * 6000 * 1152
    report = plan(GLM5, "-tp 4 -dcp 4 -dp 2 --num-gpu-blocks-override 11")
    assert report["max_context_tokens"] == report["cache_tokens_per_replica"] == 640
    assert (report[TOKENS], report["gpu_count"]) == (1280, 8)
    report = plan(GLM5, "-tp 4 -dcp 4 --block-size 64 --num-gpu-blocks-override 11")
    assert report[TOKENS] == 2560


def test_only_the_layers_weights_are_offloaded(plain):
    every, experts = (
        plan(GLM5, f"-tp 2 --cpu-offload-gb 1 {names}")
        for names in ("", "--cpu-offload-params experts")
    )
    assert 0 < every[WEIGHTS] < experts[WEIGHTS] < plain[WEIGHTS]
    assert every[WEIGHTS] + every["offloaded_bytes_per_gpu"] == plain[WEIGHTS]


def test_a_second_file_adds_its_weights_and_cache_and_limits_the_context(tmp_path):
    draft = rewrite("glm52", tmp_path / "d.gguf", {"glm-dsa.context_length": 4096})
    main, alone = plan(GLM5, "-tp 2"), plan(draft, "-tp 2")
    both = plan(GLM5, f"-tp 2 -sc.model={draft} -sc.num_speculative_tokens=3")
    for figure in (WEIGHTS, PER_TOKEN):
        assert both[figure] == main[figure] + alone[figure]
    assert both["max_context_tokens"] == 4096 and str(draft) in both["command"]


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("-tp 4 -dcp 3", "3 does not divide tensor parallel size 4.* 1, 2, 4"),
        ("-dp 3", "3 data-parallel replicas do not divide"),
        ("--gpus 1000000", "cannot count 1000000 GPUs"),
        ("-pcp 2", "context cannot be divided"),
        ("--gpus 2 -tp 2 -pp 2", "takes 4 GPUs, but --gpus is 2"),
        ("--kv-cache-dtype fp8_e5m2", "cannot use a cache of type fp8_e5m2"),
        ("--max-num-seqs 9 --max-num-batched-tokens 8", "8 tokens cannot hold 9"),
        ("-tp 2 -ep --enable-dbo", "overlap with --enable-expert-parallel"),
        ("--spec-tokens 2", "nothing is named to draft"),
        ("-sc.method=mtp", "number of tokens to draft is missing"),
        ("--mtp 1 --spec-tokens 2", "a second time"),
        ("-sc.method=3", "have to be strings"),
        ("--mtp 1 --spec-model other.gguf", "cannot come from another file"),
        ("--spec-method eagle3 --spec-tokens 2", "cannot count .* eagle3"),
        (f"--spec-model {EXAMPLE} --spec-tokens 2", "the main model has"),
        ("--hf-overrides.hidden_size 8", "cannot follow an override of hidden_size"),
        ("--hf-overrides.rope_parameters.rope_type yarn", "no positive factor"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(flags, cause):
    with pytest.raises(SystemExit, match=f"^error: /.*{cause}"):
        plan(GLM5, flags)


def test_only_a_sparse_model_divides_its_cache(tmp_path):
    for file in (
        path_of("deepseek_v3"),
        ordinary.convert("qwen3", tmp_path / "q.gguf"),
    ):
        with pytest.raises(SystemExit, match="its context cannot be divided"):
            plan(file, "-tp 2 -dcp 2")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--max-model-len 0", "such as 32k, or auto"),
        ("--max-model-len 1.5K", "Did you mean to use 1.5k"),
        ("--cpu-offload-gb nan", "give a number of GiB"),
        ("-sc [1]", "give a JSON object"),
        ("-sc.method", "is a dotted key without a value"),
        ("--config absent.yaml", "absent.yaml"),
    ],
)
def test_a_bad_value(capsys, flags, cause):
    with pytest.raises(SystemExit):
        printed(GLM5, flags)
    assert cause in capsys.readouterr().err
