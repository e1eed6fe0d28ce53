# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The one-rank benchmark: its GGUF file, its sizing, and its llama.cpp run."""

import argparse
import dataclasses
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from benchmarks import llama_cpp
from benchmarks.serving import one_rank
from benchmarks.serving.rank_file import (
    count_weight_bytes,
    make_rank_preset,
    write_rank_file,
)

BATCHED_BENCH_STUB = """#!{python}
import json, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
print("a line that is not JSON")
for index, size in enumerate(options["-npl"].split(",")):
    record = {{"pl": int(size), "run": index, "n_kv_max": int(options["--ctx-size"])}}
    print(json.dumps(record))
sys.exit("out of memory")
"""


def test_rank_file_has_each_tensor_at_its_offset(tmp_path):
    preset = dataclasses.replace(
        make_rank_preset(2), dense_layers=0, experts=2, vocab=512, heads=1
    )
    write_rank_file(path := tmp_path / "rank.gguf", preset)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, tensor in tensors.items():
        assert tensor.data.reshape(-1)[-32:].any(), name
        if name.endswith("norm.weight"):
            assert (tensor.data == np.float32(0.1 if "kv_a" in name else 1)).all(), name
    down = tensors["blk.1.ffn_down_exps.weight"]
    values = gguf.dequantize(down.data, down.tensor_type)
    assert values.std() == pytest.approx(preset.expert_width**-0.5, rel=0.1)
    first, second = (tensors[f"blk.{n}.ffn_gate_inp.weight"].data for n in (0, 1))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    "gpu_gb, shm_gb, disk_gb, in_shm, num_layers",
    [(84, 68, 500, True, 78), (84, 0.06, 500, False, 78), (84, 30, 20, True, 40)]
    + [(40, 68, 500, True, 35)],
)
def test_layer_count_fits_the_gpu_and_the_directory(
    monkeypatch, gpu_gb, shm_gb, disk_gb, in_shm, num_layers
):
    def get_disk_usage(path):
        return SimpleNamespace(free=1e9 * (shm_gb if path.name == "shm" else disk_gb))

    monkeypatch.setattr(one_rank.shutil, "disk_usage", get_disk_usage)
    monkeypatch.setattr(one_rank.torch.cuda, "mem_get_info", lambda: (gpu_gb * 1e9, 0))
    args = argparse.Namespace(layers=None, directory=None)
    directory, chosen = one_rank._choose_directory_and_layers(args, 10**8)
    assert (directory.name == "shm", chosen) == (in_shm, num_layers)
    assert count_weight_bytes(make_rank_preset(chosen)) < get_disk_usage(directory).free


def test_llama_cpp_results_skip_warm_up_and_arrive_before_a_failure(tmp_path):
    stub = tmp_path / "llama-batched-bench"
    stub.write_text(BATCHED_BENCH_STUB.format(python=sys.executable))
    stub.chmod(0o755)
    model = tmp_path / "m.gguf"
    results = llama_cpp.stream_gpu_results(stub, model, 2048, 50, [1, 32], "on")
    assert next(results) == {"pl": 1, "run": 1, "n_kv_max": 32 * 2304}
    assert next(results) == {"pl": 32, "run": 3, "n_kv_max": 32 * 2304}
    with pytest.raises(RuntimeError, match="code 1:\nout of memory"):
        next(results)
