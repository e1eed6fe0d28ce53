# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Every way to name a model: locally, and on a hub of our own."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests import ordinary
from tests.hub import REPOSITORY, commit_of
from tests.loader.hub_files import FILES, SINGLE, SPLIT
from tests.models import EXAMPLE, config_folder, copy_shards, path_of, shards
from vllm.entrypoints.cli.gguf import run_early
from vllm.tokenizers import get_tokenizer
from vllm.transformers_utils.gguf import GGUFError, is_gguf_reference
from vllm.transformers_utils.gguf.sources import preview
from vllm.transformers_utils.gguf.sources.hub import HubOptions
from vllm.transformers_utils.gguf.sources.opening import open_model
from vllm.transformers_utils.gguf.sources.references import choose


def fetched(hub):
    return sorted(name for name, _ in hub.downloads)


@pytest.mark.parametrize(
    "choice, names",
    [
        (":UD-Q4_K_XL", SPLIT),
        (":ud-q4_k_xl", SPLIT),
        (":Q4_K_XL", SPLIT),
        (f"/{SPLIT[1]}", SPLIT),
        (":q8_0", [SINGLE]),
        (f"/{SINGLE}", [SINGLE]),
    ],
)
def test_only_that_quantization_is_downloaded_and_once(hub, configure, choice, names):
    reference = REPOSITORY + choice
    for _ in range(2):
        config = configure(reference)
        assert fetched(hub) == names
    assert config.model_config.served_model_name == reference
    files = [Path(path).read_bytes() for path in config.quant_config.plan.files]
    assert files == [FILES[name] for name in names]


@pytest.mark.parametrize(
    "choice, name",
    [
        ("Q2_K", "m-Q2_K.gguf"),
        ("F16", "m.f16.GGUF"),
        ("IQ2_M", "m-IQ2_M.gguf"),
        ("UD-IQ2_M", "m-UD-IQ2_M.gguf"),
        ("Q4_0", "m-Q4_0.gguf"),
        ("Q6_K", "Q6_K/m-00001-of-00002.gguf"),
        ("M-00002-of-00002.gguf", "Q6_K/m-00001-of-00002.gguf"),
    ],
)
def test_labels_are_matched_whole(choice, name):
    others = ["Q2_K_L", "BF16", "IQ2_M", "UD-IQ2_M", "Q4_0", "Q4_0_4_4", "Q4_0-fast"]
    names = [name, "mmproj-F16.gguf", *(f"m-{label}.gguf" for label in others)]
    assert choose("repo", names, choice) == name


@pytest.mark.parametrize(
    "choice, cause",
    [
        ("", f"holds 4 GGUF models .*Model-Q2_K.gguf, {SINGLE}, Other-Q8_0.gguf, UD-"),
        (":Q8_0", rf"fits 2 of its GGUF models \({SINGLE}, Other-Q8_0.gguf\)"),
        (":Q5_K", "has no Q5_K, but it has Model-Q2_K.gguf, "),
        ("/gone.gguf", "has no gone.gguf, but it has Model-Q2_K.gguf, "),
    ],
)
def test_an_unclear_reference_lists_the_choices(hub, configure, choice, cause):
    hub.revisions["main"]["Other-Q8_0.gguf"] = b"never read"
    with pytest.raises(GGUFError, match=f"{cause}.*{REPOSITORY}:QUANT"):
        configure(REPOSITORY + choice)
    assert set(fetched(hub)) <= {"config.json"}


def test_revision_and_download_dir(hub, configure, tmp_path, capsys):
    reference, folder = f"{REPOSITORY}:Q8_0", tmp_path / "models"
    config = configure(reference, revision="old", download_dir=str(folder))
    path = Path(config.quant_config.plan.source)
    assert path.is_relative_to(folder) and path.parent.name == commit_of("old")
    assert path.read_bytes() == EXAMPLE.read_bytes() and fetched(hub) == [SINGLE]
    assert config.model_config.served_model_name == reference
    capsys.readouterr()
    run_early(["gguf", "check", reference, "--revision", commit_of("old"), "--json"])
    assert commit_of("old") in json.loads(capsys.readouterr().out)["files"][0]


@pytest.mark.parametrize(
    "reference, revision, cause",
    [
        ("org/other:Q8_0", None, "the hub shows no repository org/other"),
        (f"{REPOSITORY}:Q8_0", "new", "has no revision new. Check --revision"),
        (f"{REPOSITORY}:Q8_0", None, "is gated.*hf auth login"),
    ],
)
def test_what_the_hub_refuses(hub, configure, reference, revision, cause):
    hub.token = "test"
    with pytest.raises(GGUFError, match=cause):
        configure(reference, revision=revision)


def test_a_token_opens_a_gated_repository(hub, configure):
    hub.token = "test"
    configure(f"{REPOSITORY}:Q8_0", hf_token="test")
    assert fetched(hub) == [SINGLE]


def test_offline_only_the_cache_is_used(hub, configure, monkeypatch):
    paths = open_model(f"{REPOSITORY}:UD-Q4_K_XL").paths
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = 0
    config = configure(f"{REPOSITORY}:UD-Q4_K_XL")
    assert list(config.quant_config.plan.files) == list(map(str, paths))
    with pytest.raises(GGUFError, match="HF_HUB_OFFLINE is set, .* has no Q8_0"):
        configure(f"{REPOSITORY}:Q8_0")
    with pytest.raises(GGUFError, match="HF_HUB_OFFLINE is set"):
        configure(f"{REPOSITORY}:Q8_0", revision="old")
    assert not hub.requests


@pytest.mark.parametrize("revision", [None, commit_of("main")])
def test_the_cache_serves_while_the_hub_is_down(hub, revision):
    paths = open_model(f"{REPOSITORY}:Q8_0").paths
    hub.stop()
    assert open_model(f"{REPOSITORY}:Q8_0", HubOptions(revision)).paths == paths
    with pytest.raises(GGUFError, match="the hub cannot be reached"):
        open_model(f"{REPOSITORY}:Q2_K", HubOptions(revision))


def test_download_after_dropped_connection_resumes_with_progress(hub, capsys):
    hub.faults = ["drop"]
    (path,) = open_model(f"{REPOSITORY}:Q8_0").paths
    first_offset, retry_offset = (start for _, start in hub.downloads)
    assert first_offset == 0 and retry_offset > len(FILES[SINGLE]) // 3
    assert path.read_bytes() == FILES[SINGLE]
    assert f"{SINGLE}: 100%" in capsys.readouterr().err


def test_a_corrupt_download_is_not_kept(hub):
    hub.faults = ["corrupt"]
    with pytest.raises(GGUFError, match="does not match the hub's checksum"):
        open_model(f"{REPOSITORY}:Q8_0")
    assert open_model(f"{REPOSITORY}:Q8_0").paths[0].read_bytes() == FILES[SINGLE]


def test_a_tokenizer_takes_only_the_first_shard(hub):
    assert get_tokenizer(f"{REPOSITORY}:UD-Q4_K_XL").encode("<|user|>") == [699]
    assert fetched(hub) == SPLIT[:1]


@pytest.mark.parametrize("label", ["UD-Q4_K_XL", "F32"])
@pytest.mark.parametrize("command", ["inspect", "plan --gpu h100"])
def test_a_look_at_a_model_fetches_only_headers(
    hub, tmp_path, capsys, monkeypatch, command, label
):
    def report():
        run_early(["gguf", *command.split(), f"{REPOSITORY}:{label}", "--json"])
        return json.loads(capsys.readouterr().out) | {"files": None}

    monkeypatch.setattr(preview, "_FIRST_BYTES", 1024)
    llama = ordinary.convert("llama3", tmp_path / "m.gguf")  # it needs one tensor too
    hub.revisions["main"]["Llama-F32.gguf"] = llama.read_bytes()
    previewed = report()
    assert 0 < hub.bytes_asked < 100_000 and not list(tmp_path.glob("hub/*/blobs/*"))
    open_model(f"{REPOSITORY}:{label}")
    capsys.readouterr()
    assert report() == previewed


def test_a_look_at_a_broken_file_names_the_hubs(hub):
    with pytest.raises(
        SystemExit, match=f"{REPOSITORY}/Model-Q2_K.gguf: this is not a"
    ):
        run_early(["gguf", "inspect", f"{REPOSITORY}:Q2_K"])


def test_paths_into_a_hubs_cache(hub, tmp_path):
    paths = open_model(f"{REPOSITORY}:UD-Q4_K_XL").paths
    assert all(path.is_symlink() for path in paths)
    snapshot, link = paths[0].parents[1], tmp_path / "current.gguf"
    link.symlink_to(paths[1])
    for reference in (paths[2], paths[0].parent, snapshot, f"{snapshot}:q4_k_xl", link):
        assert is_gguf_reference(reference)
        assert open_model(str(reference)).paths == paths


def test_a_mistyped_path_asks_no_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/glm").mkdir(parents=True)
    for reference in ("models/x.gguf", "models/glm/x.gguf", "./a/b/x.gguf"):
        with pytest.raises(GGUFError, match="no such file"):
            open_model(reference)
    assert not hub.requests


def test_a_downloaded_folder_with_its_config_and_projector(configure, tmp_path):
    first, *_ = copy_shards("glm5", config_folder(tmp_path, "glm5"))
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"never read")
    assert configure(tmp_path).quant_config.plan.source == str(first)
    shutil.copy(path_of("glm52"), tmp_path)
    with pytest.raises(GGUFError, match=f"2 GGUF models .{first.name}, glm52.gguf"):
        configure(tmp_path)


def test_odd_names_in_a_read_only_folder(load, tmp_path):
    (folder := tmp_path / "my modèles [模型]").mkdir()
    for number, shard in enumerate(shards("glm5"), 1):
        path = folder / f"GLM 5 é-{number:05}-of-00003.GGUF"
        shutil.copyfile(shard, path).chmod(0o444)
    folder.chmod(0o555)

    def state():  # the permissions would not stop root
        return {p: os.stat(p).st_mtime_ns for p in (folder, *folder.iterdir())}

    before = state()
    for reference in (folder, path):
        assert len(load(reference).quant_config.plan.files) == 3
    assert state() == before
    folder.chmod(0o755)
