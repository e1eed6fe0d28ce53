# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the release wrote to disk still opens, whole. `samples.py` made the samples."""

import base64
import json
import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import constants

from benchmarks.serving.comparison import results
from benchmarks.serving.load_speed import single_rank
from tests.compatibility import samples
from tests.compatibility.samples import META, PARTIAL, RELEASE, WHOLE, sample
from tests.models import FIXTURES, path_of
from vllm.engine.arg_utils import EngineArgs
from vllm.kernels.common import tuning
from vllm.model_executor.model_loader import get_model
from vllm.tokenizers import get_tokenizer
from vllm.transformers_utils.gguf.planning.plan import PLAN_FILE, LoadPlan
from vllm.transformers_utils.gguf.sources.opening import open_model


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    tuning.tuned.cache_clear()
    yield tmp_path
    tuning.tuned.cache_clear()


def test_every_tuned_tile_setting_is_still_applied(cache_root):
    (cache_root / "tiles").mkdir()
    shutil.copy(RELEASE / "tiles.json", cache_root / "tiles/meta.json")
    choose, chosen = tuning.choose, {}

    def watched(device, case, options, default):
        chosen[case] = choose(device, case, options, default)
        return chosen[case]

    with mock.patch.object(tuning, "choose", watched):
        samples.launch_tunable_kernels()
    stored = sample("tiles.json")["settings"]
    # Their kernels no longer exist, so nothing asks for them.
    obsolete = {
        case for case in stored if case.startswith(("cuda_matvec:", "cuda_moe:"))
    }
    applied = {case: str(chosen[case]) for case in stored.keys() & chosen.keys()}
    assert applied == {case: stored[case] for case in stored.keys() - obsolete}
    assert tuning.tuned(META) == stored


def test_benchmark_results_give_the_same_summary(tmp_path):
    stored = sample("throughput.json")
    summary = stored["summary"]
    assert results.summarize(stored["rounds"], long=600) == summary
    assert len(results.table(summary).splitlines()) == 2 + len(summary)
    results.plot(summary, "title", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def model_folder(cache_root):
    """The config, tokenizer and load plan that the release cached for a fixture."""
    folder = shutil.copytree(RELEASE / "glm5", cache_root / "gguf/released")
    plan = (folder / PLAN_FILE).read_text()
    (folder / PLAN_FILE).write_text(plan.replace(samples.FIXTURES_MARK, str(FIXTURES)))
    return folder


def holds(whole, part):
    """Whether `whole` has all of `part`. Its objects may have further keys."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_cached_plan_is_read_without_loss(model_folder):
    stored = json.loads((model_folder / PLAN_FILE).read_text())
    assert stored["draft"] and stored["skipped"] and stored["digests"]
    assert holds(json.loads(LoadPlan.read(str(model_folder)).to_json()), stored)


def parameters_of(model):
    config = EngineArgs(model=str(model), max_model_len=256).create_engine_config()
    with single_rank(config):
        return config, dict(get_model(vllm_config=config).named_parameters())


def test_a_cached_folder_loads_the_same_model_as_its_file(model_folder):
    config, stored = parameters_of(model_folder)
    assert config.model_config.model == str(model_folder)
    torch.testing.assert_close(
        stored, parameters_of(path_of("glm5"))[1], rtol=0, atol=0
    )


def test_a_cached_tokenizer_gives_the_ids_of_llama_cpp(model_folder):
    cases = json.loads((FIXTURES / "glm5/tokenizer_cases.json").read_text("utf-8"))
    tokenizer = get_tokenizer(str(model_folder))
    found = [tokenizer.encode(case["text"]) for case in cases["texts"]]
    assert found == [case["ids"] for case in cases["texts"]]
    assert tokenizer.chat_template.startswith("[gMASK]")


@pytest.fixture
def hub(tmp_path):
    """A hub, and the cache that the release's downloads from it left."""
    listing = sample("hub_cache.json")
    for name, content in (listing["files"] | listing["links"]).items():
        (path := tmp_path / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
        if name in listing["links"]:
            path.symlink_to(content)
        else:
            path.write_bytes(base64.b64decode(content))
    with samples.hub_of_small_files(tmp_path) as running:
        yield running


@pytest.mark.parametrize("offline", [False, True])
def test_a_finished_download_is_not_repeated(hub, offline):
    with mock.patch.object(constants, "HF_HUB_OFFLINE", offline):
        (path,) = open_model(WHOLE).paths
    assert path.read_bytes() == hub.revisions["main"][path.name]
    assert hub.downloads == []


def test_a_broken_off_download_resumes(hub, tmp_path):
    (partial,) = tmp_path.rglob("*.incomplete")
    kept = partial.stat().st_size
    (path,) = open_model(PARTIAL).paths
    assert kept > 0 and hub.downloads == [(path.name, kept)]
    assert path.read_bytes() == hub.revisions["main"][path.name]
