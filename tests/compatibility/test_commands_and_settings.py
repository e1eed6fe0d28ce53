# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What a user of the release typed still works: commands, flags and settings."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.compatibility.samples import arguments_of, sample
from tests.models import ROOT, path_of
from tools.build.upstream import SDIST, WHEEL, BuildError
from tools.submit.projects import PLUGIN
from vllm import envs
from vllm.config import AttentionConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.kernels.common import kernel_set, native
from vllm.model_executor.models.generic_dsa import uses_generic_indexer
from vllm.utils.import_utils import resolve_obj_by_qualname

COMMANDS = sample("commands.json")
CPU = torch.device("cpu")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_its_released_arguments(command):
    present = arguments_of(command)
    for name, (count, required, choices) in COMMANDS[command].items():
        count_now, required_now, choices_now = present.pop(name)
        assert count_now == count and required_now <= required, name
        assert not choices_now or (choices and set(choices) <= set(choices_now)), name
    assert not [name for name, (_, required, _) in present.items() if required]


def python(*arguments, cwd=ROOT, **settings):
    command, env = [sys.executable, *arguments], os.environ | settings
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("tool", ["patches", "pin", "tree"])
def test_the_build_tools_run_with_no_package_installed(tool):
    result = python("-S", "-m", f"tools.{tool}", "--help")
    assert re.match(rf"usage: .*\b{tool}\b", result.stdout), result.stderr


def test_the_search_for_nvcc_runs_under_its_former_name():
    result = python("-S", "-m", "tools.cuda_toolkit", VLLM_GGUF_NVCC="none")
    assert result.returncode == 0 and "VLLM_GGUF_NVCC is none" in result.stderr


@pytest.mark.parametrize(
    "script", ["tools/parity.py", "tools/make_glm5.py", "benchmarks/throughput.py"]
)
def test_a_script_runs_by_its_former_path_from_any_folder(script, tmp_path):
    result = python(ROOT / script, "--help", cwd=tmp_path)
    assert re.match(rf"usage: .*\b{(ROOT / script).stem}\b", result.stdout), (
        result.stderr
    )


@pytest.mark.parametrize(
    "name, present",
    [
        ("PORTABLE_MLA", "GENERIC_MLA"),
        ("portable_attn", "CPU_ONLY_ATTN"),
        ("TRITON_MLA_SPARSE", "TRITON_MLA_SPARSE"),
    ],
)
def test_attention_backends(name, present):
    assert AttentionConfig(backend=name).backend.get_class().get_name() == present


@pytest.mark.skipif(torch.cuda.is_available(), reason="these are a CPU's names")
def test_an_engine_is_configured_with_former_names():
    worker = "vllm.v1.worker.portable_cpu_worker.PortableCPUWorker"
    config = EngineArgs(
        model=str(path_of("deepseek_v3")),
        max_model_len=256,
        attention_backend="PORTABLE_MLA",
        worker_cls=worker,
    ).create_engine_config()
    assert config.attention_config.backend.name == "GENERIC_MLA"
    assert resolve_obj_by_qualname(worker).__name__ == "CpuOnlyWorker"


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may choose it unasked")
@pytest.mark.parametrize("asked", [True, False])
def test_the_override_that_asks_for_our_indexer(asked):
    config = SimpleNamespace(hf_config=SimpleNamespace(portable_indexer=asked))
    assert uses_generic_indexer(config) == asked


def test_the_cpu_level_without_vector_instructions(monkeypatch):
    monkeypatch.delenv("VLLM_GGUF_KERNELS", raising=False)
    monkeypatch.setenv("VLLM_GGUF_CPU_LEVEL", "portable")
    assert kernel_set.describe(CPU).startswith("C++ (scalar, ")
    assert native.library_path("portable").samefile(native.library_path("scalar"))
    assert envs.environment_variables["VLLM_GGUF_CPU_LEVEL"]() == "portable"


@pytest.mark.parametrize("value", ["auto", "triton"])
def test_the_choice_of_kernels(monkeypatch, value):
    monkeypatch.setenv("VLLM_GGUF_KERNELS", value)
    assert kernel_set.uses_triton(CPU) == (value == "triton")


@pytest.mark.parametrize(
    "setting", ["VLLM_UPSTREAM_WHEEL", "VLLM_UPSTREAM_SDIST", "VLLM_GGUF_PLUGIN_SDIST"]
)
def test_a_local_copy_of_an_archive(monkeypatch, tmp_path, setting):
    (archive,) = (a for a in (WHEEL, SDIST, PLUGIN.source) if a.setting == setting)
    (tmp_path / "copy").write_text("not the archive")
    monkeypatch.setenv(setting, str(tmp_path / "copy"))
    with pytest.raises(BuildError, match=str(tmp_path / "copy")):
        archive.fetch()
