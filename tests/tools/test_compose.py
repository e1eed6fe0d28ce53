# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The build stops on anything that would change the pinned release by accident."""

import pytest

from tools.build import compose, patches, upstream
from tools.build.upstream import BuildError


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    tree = tmp_path_factory.mktemp("patches") / "tree"
    patches.checkout(tree)
    return tree


@pytest.mark.xdist_group("patches")
def test_the_series_round_trips_through_commits(patched, tmp_path):
    patches.export(patched, tmp_path)
    exported = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert exported == {path.name: path.read_text() for path in compose.series()}


@pytest.mark.xdist_group("patches")
def test_a_patch_for_another_file_stops_the_build(patched):
    # This one only inserts lines, which git alone would do a second time.
    with pytest.raises(BuildError, match="0001.* does not apply: vllm/platforms/cuda"):
        compose.apply_patch(compose.series()[0], patched)


def test_patches_are_few_lines_with_a_reason_and_no_context():
    changed = 0
    for patch in compose.series():
        message, _, diff = patch.read_text().partition("\n---\n")
        assert "Drop this when" in message
        lines = diff.splitlines()
        assert not [line for line in lines if line.startswith(" ")]
        changed += sum(
            line[0] in "+-" and line[:3] not in ("+++", "---") for line in lines
        )
    assert 0 < changed <= 450


def test_no_file_of_ours_replaces_one_of_upstreams(tmp_path):
    files = compose.our_files()[:1]
    compose.add_files(files, tmp_path)
    with pytest.raises(BuildError, match="would overwrite"):
        compose.add_files(files, tmp_path)


def test_a_wrong_hash_stops_the_build(tmp_path):
    (tmp_path / "vllm.whl").write_bytes(b"something else")
    with pytest.raises(BuildError, match="has SHA-256"):
        upstream.verify(tmp_path / "vllm.whl")
