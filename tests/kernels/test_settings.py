# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Every tile setting that a default or the tuner can choose, and the tuner's file."""

from dataclasses import replace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from tests.kernels import test_packed as packed
from tests.kernels import test_sparse_mla as sparse
from tests.kernels.conftest import Kernels
from tests.kernels.launches import recorded
from tools.check import compile_kernels
from vllm.kernels.common import kernel_set, tuning
from vllm.kernels.common.model_shape import GLM_5_RANK
from vllm.kernels.common.operation import ROUNDING
from vllm.kernels.gguf import ops
from vllm.kernels.gguf import triton_launch as packed_launch
from vllm.kernels.sparse_mla import triton_launch as sparse_launch

TRITON = Kernels("cuda" if torch.cuda.is_available() else "cpu", int8_inputs=False)
CPU = torch.device("cpu")
OPTIONS = {
    "matvec": packed_launch.MATVEC_WARPS,
    "routes_per_tile": packed_launch.ROUTES_PER_TILE,
    "tiled_matmul": packed_launch.TILES,
    "attend": sparse_launch.ATTEND_TILES,
    "splits": sparse_launch.SPLITS,
    "score_keys": sparse_launch.SCORE_TILES,
    "waves": sparse_launch.WAVES,
}


def each(name):
    return pytest.mark.parametrize(name, OPTIONS[name], ids=str)


@pytest.fixture
def use(monkeypatch):
    """Runs a check with some settings, and makes sure that it asked for them."""
    monkeypatch.setenv(kernel_set.SETTING, "triton")

    def use(check, *arguments, **settings):
        try:
            with tuning.trying(settings) as asked:
                check(TRITON, *arguments)
        except OutOfResources:
            pytest.skip("the tuner drops a setting that this GPU has no room for")
        assert settings.keys() <= {case.partition(":")[0] for case in asked}

    return use


def check_matmul(kernels, tokens):
    weight, values = packed.weight(kernels, "Q5_0", 139, 9 * 32)
    x = packed.exact_inputs(tokens, weight.columns)
    out = ops.matmul(x.to(kernels.device, torch.float16), [weight])
    packed.assert_rows_close(out, x @ values.T, ROUNDING[torch.float16])


@each("matvec")
def test_few_tokens(use, matvec):
    use(check_matmul, 2, matvec=matvec)
    use(packed.check_moe, ["Q4_K", "Q6_K", "Q8_0"], 1, 3, matvec=matvec)


@each("routes_per_tile")
@each("tiled_matmul")
def test_many_tokens(use, routes_per_tile, tiled_matmul):
    settings = {"routes_per_tile": routes_per_tile, "tiled_matmul": tiled_matmul}
    use(check_matmul, routes_per_tile + 3, **settings)
    names = ["Q4_K", "Q8_0", "F16"]
    use(packed.check_moe, names, routes_per_tile // 2, 3, torch.bfloat16, **settings)


@each("attend")
@pytest.mark.parametrize("fp8", [False, True])
def test_attention_tiles(use, attend, fp8):
    shapes = [(140, 1)], 19, 48, 16, 130, torch.bfloat16, 2**-8, fp8
    use(sparse.check_attention, *shapes, attend=attend)


@each("splits")
def test_attention_splits(use, splits):
    shapes = [(300, 1)], 2, 144, 16, 290, torch.float32, 1e-5
    use(sparse.check_attention, *shapes, splits=splits)


@each("score_keys")
@each("waves")
def test_indexer_tiles(use, monkeypatch, score_keys, waves):
    monkeypatch.setattr(tuning, "multiprocessors", lambda device: 4)
    shapes = [(300, 1), (90, 2)], 20, 24, 25, 16, torch.bfloat16
    use(sparse.check_selection, *shapes, score_keys=score_keys, waves=waves)


def launch_the_largest():
    """Beyond any real model: a million tokens of context, or in a batch."""
    model = replace(GLM_5_RANK, vocabulary=1_000_000, hidden=65_536, heads=128)
    for operation in compile_kernels.operations_of(model):
        most = 2**17 if "lengths" in operation.per_token else 2**20
        for tokens, context in ((1, 2**24), (32, 2**20), (most, 4096)):
            compile_kernels.launch(operation, tokens, length=context)


@pytest.mark.parametrize("tuned", [{}, pytest.param(OPTIONS, marks=pytest.mark.slow)])
def test_no_grid_axis_but_the_first_can_pass_65535(tuned):
    with recorded() as launches:
        with tuning.trying({}) as asked:
            launch_the_largest()
        names = {case.partition(":")[0]: set(found) for case, found in asked.items()}
        assert names == {name: set(options) for name, options in OPTIONS.items()}
        for name, options in tuned.items():
            for option in options:
                with tuning.trying({name: option}):
                    launch_the_largest()
    assert max(max(launch.grid[1:], default=0) for launch in launches) <= 65_535
    assert max(launch.grid[0] for launch in launches) > 65_535


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    yield tuning.save(CPU, {"attend: measured": sparse_launch.ATTEND_TILES[2]})
    tuning.tuned.cache_clear()


def test_a_tuned_setting_serves_only_its_own_case(own_file):
    tiles = sparse_launch.ATTEND_TILES
    assert tuning.choose(CPU, "attend: measured", tiles, tiles[0]) is tiles[2]
    assert tuning.choose(CPU, "attend: other", tiles, tiles[0]) is tiles[0]


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"version": 2}']
    + [f'{{"version": 1, "settings": {{"a: b": {v}}}}}' for v in ('"3"', "null")],
)
def test_a_broken_file_of_settings_is_named(own_file, text):
    own_file.write_text(text)
    with pytest.raises(ValueError, match=f"{own_file}: .* Delete the file"):
        tuning.choose(CPU, "a: b", (1, 2), 1)
