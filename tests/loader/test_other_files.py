# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What else lies in a folder or a repository: side files, and a model's byte parts."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from tests.hub import REPOSITORY
from tests.models import EXAMPLE, metadata_of, raw_tensors, shards, write
from vllm.transformers_utils.gguf import GGUFError, is_gguf_reference
from vllm.transformers_utils.gguf.sources.opening import open_metadata, open_model
from vllm.transformers_utils.gguf.sources.references import choose

MODEL = "Model-Q8_0.gguf"


@pytest.mark.parametrize("label", [None, "Q8_0"])
@pytest.mark.parametrize(
    "other",
    [
        *("mmproj-Model-Q8_0.gguf", "Model.mmproj-Q8_0.gguf"),
        *("imatrix.gguf", "imatrix_unsloth.gguf", "Model-Q8_0-imatrix.gguf"),
        *("mtp-Model-Q8_0.gguf", "MTP/mtp-Model-Q8_0.gguf", "Model-mtp-Q8_0.gguf"),
        *("eagle3-Model-Q8_0.gguf", "dflash-Model-Q8_0.gguf", "dspark-Model-Q8_0.gguf"),
        *("Model-DFlash-Q8_0.gguf", "Model-draft-Q8_0.gguf", "ple-Model-Q8_0.gguf"),
        *("Model-Q8_0-LoRA.gguf", "lora-Q8_0.gguf", "control_vector.gguf"),
        *("Model-vocab.gguf", "ggml-vocab-glm.gguf"),
        *(f"._{MODEL}", f"__MACOSX/._{MODEL}", f".cache/{MODEL}", f"@eaDir/{MODEL}"),
    ],
)
def test_a_side_file_is_passed_over_by_its_name(other, label):
    assert choose("repo", [other, MODEL], label) == MODEL


@pytest.mark.parametrize(
    "name",
    [
        "Model-imatrix-Q4_0.gguf",
        "Model-MTP-Q4_0.gguf",
        "Model-LoRA-merged-Q4_0.gguf",
        "Flora-Q4_0.gguf",
        "no-ple-Model-Q4_0.gguf",
    ],
)
def test_a_model_may_be_named_much_like_one(name):
    assert choose("repo", [name, MODEL, "mtp-Model-Q4_0.gguf"], "Q4_0") == name
    assert choose("repo", [name, "mmproj-F16.gguf"], None) == name


def test_a_side_file_is_taken_only_by_its_full_name():
    names = [MODEL, "mtp-Model-Q4_0.gguf"]
    assert choose("repo", names, names[1]) == names[1]
    with pytest.raises(GGUFError, match="no Q4_0.*mtp-Model-Q4_0.gguf is a draft"):
        choose("repo", names, "Q4_0")


def test_in_a_folder_the_header_tells_what_the_name_does_not(tmp_path):
    own, tensor = metadata_of("glm5"), {"t": np.ones(4)}
    mtp = {n: t for n, t in raw_tensors("glm5").items() if n.startswith("blk.3.")}
    others = [
        (own | {"general.type": "adapter"}, tensor),
        ({"general.type": "imatrix"}, tensor),
        ({"general.architecture": "clip"}, tensor),
        ({"general.architecture": "eagle3"}, tensor),
        ({"general.architecture": "controlvector"}, tensor),
        (own, {}),
        (own, mtp),
    ]
    for number, contents in enumerate(others):
        write(tmp_path / f"{number}-Q8_0.gguf", *contents)
    (folder := tmp_path / "Q8_0.gguf").mkdir()
    path = shutil.copy(EXAMPLE, folder / "with-a-lora-Q8_0.gguf")
    for reference in (tmp_path, f"{tmp_path}:Q8_0"):
        assert open_model(str(reference)).paths == [path]


def test_a_broken_file_is_not_passed_over_for_another_model(tmp_path):
    shutil.copy(EXAMPLE, tmp_path / "a.gguf")
    (tmp_path / "b.gguf").write_bytes(b"GG")
    with pytest.raises(GGUFError, match="holds 2 GGUF models"):
        open_model(str(tmp_path))


def cut(data, names):
    size = -(-len(data) // len(names))
    return {name: data[i * size :][:size] for i, name in enumerate(names)}


def put(folder, files):
    for name, data in files.items():
        (folder / name).write_bytes(data)


@pytest.mark.parametrize(
    "names",
    [
        [f"{MODEL}.part{n}of12" for n in range(1, 13)],
        *(
            [MODEL + ending for ending in endings.split()]
            for endings in (
                "-split-a -split-b",
                ".partaa .partab",
                ".001 .002 .003",
                ".part0 .part1",
                "_part_01 _part_02",
                ".aa .ab",
            )
        ),
    ],
    ids=lambda names: names[0],
)
def test_the_remedy_for_byte_parts_joins_them(tmp_path, names):
    (folder := tmp_path / "my models").mkdir()
    put(folder, cut(EXAMPLE.read_bytes(), names))
    files = (folder / name for name in (names[0], names[-1], MODEL))
    remedies = set()
    for reference in (folder, f"{folder}:Q8_0", *files):
        assert is_gguf_reference(reference)
        with pytest.raises(GGUFError, match=f"{MODEL} has been cut into") as caught:
            open_model(str(reference))
        remedies.add(caught.value.remedy)
    (remedy,) = remedies
    subprocess.run(re.search("`(.*)`", remedy)[1], shell=True, check=True)
    assert open_metadata(str(folder)).paths == [folder / MODEL]
    assert (folder / MODEL).read_bytes() == EXAMPLE.read_bytes()


def test_a_missing_part_gets_no_command_that_would_join_too_few(tmp_path):
    put(tmp_path, {f"{MODEL}.part1of3": b"GGUF", f"{MODEL}.part3of3": b"rest"})
    with pytest.raises(GGUFError, match="only 2 of them are here. Download them all"):
        open_model(str(tmp_path))


def test_parts_that_keep_the_suffix(tmp_path):
    put(tmp_path, cut(EXAMPLE.read_bytes(), ["m.part1of2.gguf", "m.part2of2.gguf"]))
    for reference in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(GGUFError, match="Join them with `cat .*part1of2.gguf "):
            open_model(str(reference))


def test_a_shard_in_parts(tmp_path):
    first, second, third = shards("glm5")
    put(tmp_path, {path.name: path.read_bytes() for path in (first, third)})
    put(tmp_path, cut(second.read_bytes(), [f"{second.name}.00{n}" for n in (1, 2)]))
    for reference in (tmp_path, tmp_path / first.name):
        with pytest.raises(GGUFError, match=f"{second.name} has been cut into parts"):
            open_model(str(reference))


def test_a_whole_file_loads_whatever_its_name_and_beside_parts(tmp_path):
    copy = shutil.copy(
        EXAMPLE, tmp_path / "m.gguf.1"
    )  # as wget names a second download
    assert open_model(str(copy)).paths == [copy]
    put(tmp_path, {"other.gguf.part1of2": b"", "other.gguf.part2of2": b""})
    whole = shutil.copy(EXAMPLE, tmp_path / "m.gguf")
    assert open_model(str(tmp_path)).paths == [whole]


@pytest.mark.parametrize("choice", ["", ":Q8_0", f"/{MODEL}", f"/{MODEL}.part2of2"])
def test_parts_on_a_hub_are_not_downloaded(hub, configure, choice):
    hub.revisions["main"] = {f"{MODEL}.part{n}of2": b"never read" for n in (1, 2)}
    command = f"cat {MODEL}.part1of2 {MODEL}.part2of2 > {MODEL}"
    with pytest.raises(GGUFError, match=f"{REPOSITORY}: .*hf download.*`{command}`"):
        configure(REPOSITORY + choice)
    assert not hub.downloads
