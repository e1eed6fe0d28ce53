# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`vllm gguf inspect`, `plan` and `check`."""

import json
import shlex
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.models import FP8, config_folder, copy_shards, path_of, rewrite, values_of
from vllm.entrypoints.cli.gguf import run_early
from vllm.platforms import gpu_survey
from vllm.third_party import pynvml
from vllm.transformers_utils.gguf.sources.opening import open_model


@pytest.fixture
def gguf(capsys):
    def run(*arguments):
        assert run_early(["gguf", *map(str, arguments)])
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run


@pytest.fixture
def gpus(monkeypatch):
    def install(driver, cuda, count=8):
        for name, result in {
            "Init": None,
            "Shutdown": None,
            "DeviceGetCount": count,
            "DeviceGetHandleByIndex": None,
            "DeviceGetName": "RTX PRO 6000",
            "DeviceGetCudaComputeCapability": (12, 0),
            "DeviceGetMemoryInfo": SimpleNamespace(total=96 << 30),
            "SystemGetDriverVersion": driver,
            "SystemGetCudaDriverVersion": cuda,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, result=result: result)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def test_inspect(gguf):
    report, values = gguf("inspect", path_of("glm5"), "--json"), values_of("glm5")
    assert (report["architecture"], report["tensor_count"]) == ("glm-dsa", len(values))
    assert report["parameter_count"] == sum(tensor.size for tensor in values.values())
    assert report["bytes_by_role"]["output head"] == 709 * 210
    assert report["bytes_by_role"]["router"] == 2 * 8 * 257 * 4
    assert "other" not in report["bytes_by_role"]
    assert sum(report["bytes_by_type"].values()) == sum(
        report["bytes_by_role"].values()
    )
    assert "routed experts" in gguf("inspect", path_of("glm5"))


def test_plan_for_the_node(gguf, full_glm5):
    node = ("--gpu", "rtx-pro-6000", "--json")
    report = gguf("plan", full_glm5, "--tensor-parallel-size", 8, *node)
    assert report["fits"] and report["backend"] == "TRITON_MLA_SPARSE"
    assert report["cache_bytes_per_token"] == 78 * (576 + 128) * 2
    assert report["max_context_tokens"] == 202_752
    scratch, working = (
        report[f"{n}_bytes_per_gpu"] for n in ("scratch", "estimated_working")
    )
    assert 8192 * 6144 * 4 < scratch < working - (2 << 30)
    command = ["vllm", "serve", str(full_glm5), "--tensor-parallel-size", "8"]
    assert shlex.split(report["command"])[:5] == command

    tight = gguf("plan", full_glm5, "-tp", 8, "--gpu", 78, "--json")
    assert tight["fits"] and 0 < tight["max_context_tokens"] < 202_752
    small = gguf("plan", full_glm5, "-tp", 4, *node)
    assert (small["fits"], small["max_context_tokens"], small["command"]) == (
        False,
        0,
        None,
    )


def test_plan_follows_the_options_of_serve(gguf):
    plan = ("plan", path_of("glm5"), "--gpu", "h100", "--json")
    plain, drafting = gguf(*plan), gguf(*plan, "--mtp", 1)
    assert drafting["cache_bytes_per_token"] == plain["cache_bytes_per_token"] // 3 * 4
    assert drafting["weight_bytes_per_gpu"] > plain["weight_bytes_per_gpu"]
    assert "--enable-expert-parallel" in gguf(*plan, "-tp", 2, "-ep")["command"]
    assert not gguf(*plan, "--max-model-len", plain["max_context_tokens"] + 1)["fits"]


@pytest.mark.parametrize(
    "option, cause", [("--mtp 1", "has no MTP layer"), ("-pp 5", "from 1 to 4 work")]
)
def test_plan_refuses_what_serve_would(gguf, option, cause):
    with pytest.raises(SystemExit, match=cause):
        gguf("plan", path_of("glm52"), "--gpu", "h100", *option.split())


def test_plan_finds_the_gpus(gguf, gpus):
    gpus("580.65.06", 13_000)
    report = gguf("plan", path_of("glm5"), "--json")
    assert (report["gpu"], report["gpu_count"]) == ("RTX PRO 6000", 8)


def test_plan_counts_only_the_visible_gpus(gguf, gpus, monkeypatch):
    gpus("580.65.06", 13_000)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,5")
    assert gguf("plan", path_of("glm5"), "--json")["gpu_count"] == 2


def test_an_old_driver_with_a_newer_cuda_is_accepted(gpus):
    gpus("570.133.20", 13_000)
    assert len(gpu_survey.find_gpus()) == 8


@pytest.mark.parametrize("command", [["gguf", "plan"], ["serve"]])
def test_an_old_driver_is_named_at_once(gpus, command):
    gpus("570.133.20", 12_080)
    with pytest.raises(SystemExit, match="570.133.20 does not support CUDA 13.*R580"):
        run_early([*command, str(path_of("glm5"))])


def test_a_broken_driver_does_not_mean_the_cpu(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(gpu_survey, "has_nvidia_gpu", lambda: True)
    with pytest.raises(SystemExit, match="has GPUs, but their driver does not answer"):
        run_early(["serve", "--model", str(path_of("glm5"))])
    from vllm.platforms import resolve_current_platform_cls_qualname

    assert resolve_current_platform_cls_qualname().endswith("UnspecifiedPlatform")


def test_check_takes_the_options_of_serve(gguf, tmp_path):
    original = config_folder(tmp_path / "hf", "glm5", quantization_config=FP8)
    options = ("--hf-config-path", original, "--tokenizer", path_of("glm52"))
    assert gguf("check", path_of("glm5"), *options, "--deep", "--json")["ok"]
    (original / "tokenizer.json").write_text('{"model": {"vocab": {"other": 5}}}')
    with pytest.raises(SystemExit, match="--tokenizer .* token 5 is 'other' there"):
        gguf("check", path_of("glm5"), "--tokenizer", original)
    with pytest.raises(SystemExit, match="contradicts it: .*num_hidden_layers"):
        gguf("check", path_of("glm52"), "--hf-config-path", original)


def test_check_names_a_missing_shard(gguf, tmp_path):
    first, second, _ = copy_shards("glm5", tmp_path)
    second.unlink()
    with pytest.raises(SystemExit, match=f"missing shards: {second.name}"):
        gguf("check", first)


@pytest.mark.parametrize(
    "name, at, value",
    [
        ("output.weight", 3 * 210 + 208, struct.pack("<e", float("inf"))),
        ("token_embd.weight", 3 * 144 + 2, struct.pack("<e", float("nan"))),
        ("output_norm.weight", 3 * 4, struct.pack("<f", float("nan"))),
    ],
)
def test_a_deep_check_finds_bad_scales(gguf, tmp_path, name, at, value):
    path = rewrite("glm52", tmp_path / "m.gguf")
    with path.open("r+b") as file:
        file.seek(open_model(str(path)).tensors[name].offset + at)
        file.write(value)
    assert gguf("check", path, "--json")["ok"]
    with pytest.raises(SystemExit, match=f"{name} has 1 blocks .* starting at block 3"):
        gguf("check", path, "--deep")


def test_the_commands_import_neither_the_server_nor_the_kernels(full_glm5):
    script = f"""
import sys
from vllm.entrypoints.cli.main import main
for command in ("inspect", "check", "plan -tp 8 --gpu 96"):
    sys.argv = ["vllm", "gguf", *command.split(), "{full_glm5}"]
    main()
assert not {{"vllm.config", "vllm.kernels", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
