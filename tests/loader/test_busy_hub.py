# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A hub that fails for a while, or limits the rate of requests."""

import itertools

import pytest
from huggingface_hub import constants

from tests.hub import REPOSITORY
from tests.loader.hub_files import FILES, SINGLE, SPLIT
from vllm.entrypoints.cli.gguf import run_early
from vllm.transformers_utils.gguf import GGUFError
from vllm.transformers_utils.gguf.sources.hub import HubOptions, Repository
from vllm.transformers_utils.gguf.sources.opening import open_metadata, open_model
from vllm.transformers_utils.gguf.sources.references import has_only_gguf_weights

REFERENCE, KINDS = f"{REPOSITORY}:Q8_0", ("listing", "HEAD", "GET")


def always(status, kinds=KINDS):
    return {kind: itertools.repeat(status) for kind in kinds}


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("kind", KINDS)
def test_each_request_of_a_download_is_tried_again(hub, waits, kind, status):
    hub.busy = {kind: iter([status] * 3)}
    assert open_model(REFERENCE).paths[0].read_bytes() == FILES[SINGLE]
    assert waits.call_count >= 2


@pytest.mark.parametrize("kind", KINDS)
def test_each_request_of_a_preview_is_tried_again(hub, kind, capsys):
    hub.busy = {kind: iter([503, 429])}
    run_early(["gguf", "inspect", REFERENCE])
    assert "glm-dsa" in capsys.readouterr().out and not list(hub.busy[kind])


@pytest.mark.parametrize(
    "choice, status", [(":Q8_0", 429), (f"/{SINGLE}", 502), ("", 429), (":q8_0", 408)]
)
def test_a_cached_model_starts_without_waiting(
    hub, configure, waits, capsys, choice, status
):
    hub.revisions["main"] = {name: FILES[name] for name in (SINGLE, "config.json")}
    path = configure(REPOSITORY + choice).quant_config.plan.source
    hub.busy = always(status)
    assert configure(REPOSITORY + choice).quant_config.plan.source == path
    assert f"Taking {SINGLE} from the cache" in capsys.readouterr().err
    waits.assert_not_called()


def test_a_bare_repository_needs_no_config_in_the_cache(hub, configure):
    hub.revisions["main"] = {SINGLE: FILES[SINGLE]}
    path = str(open_model(REFERENCE).paths[0])
    hub.busy = always(429)
    assert configure(REPOSITORY).quant_config.plan.source == path


def test_a_tokenizer_needs_only_its_shard_in_the_cache(hub, waits):
    paths = open_metadata(f"{REPOSITORY}:UD-Q4_K_XL").paths
    hub.busy = always(429)
    assert open_metadata(f"{REPOSITORY}:UD-Q4_K_XL").paths == paths
    waits.assert_not_called()
    hub.busy = {"listing": iter([429] * 3)}
    assert len(open_model(f"{REPOSITORY}:UD-Q4_K_XL").paths) == len(SPLIT)


def test_a_cached_config_does_not_hide_a_repositorys_gguf_files(hub):
    Repository(REPOSITORY, REPOSITORY, HubOptions()).download(["config.json"])
    hub.busy = {"listing": iter([503] * 2)}
    assert has_only_gguf_weights(REPOSITORY)


def test_another_quantization_than_the_cached_one_is_waited_for(hub):
    open_model(f"{REPOSITORY}:UD-Q4_K_XL")
    hub.busy = {"listing": iter([429] * 3)}
    assert open_model(REFERENCE).paths[0].name == SINGLE


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_stays_busy_ends_in_one_message(hub, kind, status):
    hub.busy = always(status, [kind])
    with pytest.raises(GGUFError, match=f"{REFERENCE}: .*{status}.*Try again later"):
        open_model(REFERENCE)


def test_a_branch_is_found_offline_after_a_download_that_had_to_wait(hub, monkeypatch):
    hub.busy = {"listing": iter([503])}
    paths = open_model(REFERENCE, HubOptions("old")).paths
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(REFERENCE, HubOptions("old")).paths == paths
