# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""When a GPU's steps are split for overlap: by default, and at the user's word."""

import functools
import os
import re
import shlex
from unittest import mock

import pytest

from tests.models import config_folder, path_of
from vllm.config import ModelConfig, ParallelConfig, gguf_overlap, gguf_preflight
from vllm.config.gguf_features import check_features
from vllm.config.gguf_overlap import DECODE_THRESHOLD, PREFILL_THRESHOLD
from vllm.distributed import collectives
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.transformers_utils.gguf import GGUFError
from vllm.utils.argparse_utils import FlexibleArgumentParser

PCIE, NVLINK = 1160.0, 150.0
DEFAULTS = DECODE_THRESHOLD, PREFILL_THRESHOLD
DECODE, PREFILL = "--dbo-decode-token-threshold", "--dbo-prefill-token-threshold"


@functools.cache
def parser():
    return EngineArgs.add_cli_args(FlexibleArgumentParser())


class Chosen(Exception):
    """Ends the configuration before the CPU's platform turns overlap off."""


@pytest.fixture
def choose(monkeypatch):
    """The thresholds of decode and prefill, or None if it is off, and the log."""

    def on_a_gpu(config):
        config.device_config.device_type = "cuda"
        check_features("the model", config)
        gguf_overlap.choose_overlap(config)
        raise Chosen(config)

    def choose(options="", measured=PCIE, model="glm52", **from_python):
        words = [*shlex.split(options), "--model", str(path_of(model))]
        env = dict([words.pop(0).split("=")]) if words[0].startswith("VLLM_") else {}
        if from_python:
            arguments = EngineArgs(str(path_of(model)), **from_python)
        else:
            given = parser().parse_args(["--tensor-parallel-size", "2", *words])
            arguments = EngineArgs.from_cli_args(given)
        with (
            mock.patch.dict(os.environ, env),
            mock.patch.object(collectives, "prefill_all_reduce_us") as measure,
            mock.patch.object(gguf_overlap, "logger") as logger,
            pytest.raises(Chosen) as chosen,
        ):
            measure.return_value = measured
            try:
                arguments.create_engine_config()
            finally:
                spares_deep_gemm = os.environ.get("VLLM_DBO_COMM_SMS") == "0"
        (config,) = chosen.value.args
        parallel = config.parallel_config
        found = (
            parallel.dbo_decode_token_threshold,
            parallel.dbo_prefill_token_threshold,
        )
        assert [type(x) for x in (parallel.enable_dbo, *found)] == [bool, int, int]
        fuses = config.compilation_config.pass_config.fuse_allreduce_rms
        assert spares_deep_gemm == (fuses is False) == parallel.use_ubatching
        assert parallel.worker_cls.endswith("OverlapWorker") == parallel.use_ubatching
        log = [f"{kind}: {a[0] % a[1:]}" for kind, a, _ in logger.method_calls]
        return found if parallel.use_ubatching else None, "\n".join(log)

    monkeypatch.setattr(gguf_preflight, "prepare_engine", on_a_gpu)
    return choose


@pytest.mark.parametrize(
    "options, measured, expected, logged",
    [
        ("", PCIE, DEFAULTS, "from 2048 tokens: .* 1160 µs, measured"),
        ("", NVLINK, None, "does not overlap .* 150 µs, measured"),
        ("--no-enable-dbo", PCIE, None, "^$"),
        (f"--no-enable-dbo {PREFILL} 32", PCIE, None, "^$"),
        ("--tensor-parallel-size 1", PCIE, None, "^$"),
        ("--enable-dbo", NVLINK, DEFAULTS, "as asked"),
        ("--enable-dbo --dbo-schedule all-reduce-overlap", None, DEFAULTS, "as asked"),
        ("--ubatch-size 3", NVLINK, DEFAULTS, "as asked"),
        (f"{PREFILL} 32", NVLINK, (DECODE_THRESHOLD, 32), "from 32 tokens"),
        (f"{PREFILL} 0", NVLINK, (DECODE_THRESHOLD, 2), "from 2 tokens"),
        # These are upstream's defaults.
        (f"--enable-dbo {DECODE} 32 {PREFILL} 512", PCIE, (32, 512), "warn.*decode"),
        ("--max-num-batched-tokens 1024", PCIE, None, "is under 2048"),
        ("VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC=1", PCIE, None, "PCIE_IPC off"),
        ("-O1 --enforce-eager", PCIE, DEFAULTS, "measured"),
        (f"--enable-lora {PREFILL} 32", PCIE, None, "warning.*LoRA"),
    ],
)
def test_the_choice(choose, options, measured, expected, logged):
    found, log = choose(options, measured)
    assert found == expected and re.search(logged, log)


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--enable-lora", "LoRA"),
        ("--pipeline-parallel-size 2", "pipeline parallelism"),
        ("--enable-expert-parallel", "only all-reduce-overlap"),
        ("--data-parallel-size 2", "only all-reduce-overlap"),
        ("--dbo-schedule dispatch-combine-overlap", "only all-reduce-overlap"),
        ("-O1", "piecewise"),
        ("-cc.cudagraph_mode=PIECEWISE", "piecewise"),
        ("--runner pooling", "piecewise"),
        ("--attention-backend FLASHMLA_SPARSE", "the other's top-k"),
        ("--cpu-offload-gb 1", "offloaded weights"),
        ("-cc.pass_config.fuse_allreduce_rms=true", "only one half"),
        ("--worker-cls builtins.object", "unwritten prefix"),
        ("VLLM_DISABLE_COMPILE_CACHE=1", "ahead-of-time"),
    ],
)
def test_an_obstacle_turns_the_default_off_and_refuses_the_flag(choose, options, cause):
    found, log = choose(options)
    assert found is None and cause in log
    with pytest.raises(GGUFError, match=f"{cause}.*drop --enable-dbo"):
        choose(f"{options} --enable-dbo")


def test_python_tells_false_from_unset_too(choose):
    assert choose(tensor_parallel_size=2)[0] == DEFAULTS
    assert choose(tensor_parallel_size=2, enable_dbo=False)[0] is None


def test_a_dense_model_has_to_ask(choose):
    assert choose(model="deepseek_v3")[0] is None
    assert choose("--enable-dbo", model="deepseek_v3")[0] == DEFAULTS


@pytest.mark.parametrize(
    "gpu, hidden, expected",
    [((12, 0), 6144, DEFAULTS), ((12, 0), 256, None), ((9, 0), 6144, None)],
)
def test_without_a_measurement(choose, monkeypatch, gpu, hidden, expected):
    capability = classmethod(lambda *_, **__: DeviceCapability(*gpu))
    monkeypatch.setattr(type(current_platform), "get_device_capability", capability)
    monkeypatch.setattr(ModelConfig, "get_hidden_size", lambda _: hidden)
    assert choose(measured=None)[0] == expected


def test_other_models_keep_upstreams_defaults(tmp_path):
    model = config_folder(tmp_path, "deepseek_v3")
    given = parser().parse_args(["--model", str(model), "--skip-tokenizer-init"])
    parallel = EngineArgs.from_cli_args(given).create_engine_config().parallel_config
    for name in gguf_overlap.gguf_unset.DBO._fields:
        found, stock = getattr(parallel, name), getattr(ParallelConfig, name)
        assert type(found) is type(stock) and found == stock == getattr(given, name)
