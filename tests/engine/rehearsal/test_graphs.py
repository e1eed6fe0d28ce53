# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A faked graph behaves as a real one."""

import os
import subprocess
import sys

import pytest
import torch

from tests.engine.rehearsal.conftest import REHEARSE, SITE
from tools.check.rehearsal.graphs import CaptureError, Graph, capture, new_pool_handle


def test_a_replay_has_the_addresses_and_scalars_of_capture_and_no_python():
    x, factors, graph = torch.zeros(3), [2.0], Graph()
    with capture(graph):
        x += 1
        y = x * factors.pop()
    assert not x.any()  # capture runs nothing
    x.fill_(4)
    kept, x = x, torch.full((3,), 100.0)
    graph.replay()
    assert y.tolist() == [10] * 3 and kept.tolist() == [5] * 3


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x[: x.sum().int()],
        *(torch.nonzero, torch.unique),
        *(lambda x: x.tolist(), lambda x: x.numpy(), lambda x: x.cpu()),
    ],
)
def test_capture_refuses_a_read_on_the_host(read):
    x = torch.ones(3)
    with pytest.raises(CaptureError, match="on the host"), capture(Graph()):
        read(x)
    read(x)


def test_a_freed_input_is_an_error():
    x, graph = torch.ones(3), Graph()
    with capture(graph):
        x + 1
    del x
    with pytest.raises(CaptureError, match="freed after capture"):
        graph.replay()


def test_each_replay_poisons_what_empty_returned():
    with capture(graph := Graph()):
        floats, integers = torch.empty(3), torch.empty(3, dtype=torch.int32)
    floats.zero_(), integers.zero_()
    graph.replay()
    assert floats.isnan().all() and (integers > 2**30).all()


def test_graphs_of_one_pool_overwrite_each_others_temporaries():
    x, pool, first, second = torch.ones(64), new_pool_handle(), Graph(), Graph()
    with capture(first, pool):
        x * 2
    with capture(second, pool):
        y = x * 3
    second.replay()
    assert (y == 3).all()
    first.replay()
    assert (y == 2).all()


def test_a_process_has_eight_cards_and_poisoned_memory():
    code = """
import torch
from vllm.platforms import current_platform as platform
print(platform.is_cuda(), platform.device_count(), *platform.get_device_capability())
print(torch.empty(999).isnan().all().item())
"""
    command = [sys.executable, "-c", code]
    printed = subprocess.check_output(command, env=os.environ | SITE, cwd="/")
    assert printed.split()[-5:] == b"True 8 12 0 True".split()


def test_the_command_fails_as_vllm_does(tmp_path):
    (link := tmp_path / "rehearse").symlink_to(REHEARSE)
    command = [link, "gguf", "check", "absent.gguf"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "absent.gguf" in result.stderr
