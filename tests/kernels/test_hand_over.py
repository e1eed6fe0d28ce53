# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Experts that a GPU hands to the host's threads. Without one, it is emulated."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.conftest import Kernels
from tests.kernels.moe_cases import make_moe_shape
from tests.kernels.test_operations import assert_rows_close
from tests.kernels.test_packed import every_format, weight
from vllm.kernels.common import cuda_library, native
from vllm.kernels.common.operation import ROUNDING
from vllm.kernels.fused.moe import fused_add_norm_moe
from vllm.kernels.fused.moe_self_test import MoeShape, run_moe_self_test
from vllm.kernels.fused.samples import Drawn
from vllm.kernels.gguf import cpu, hand_over
from vllm.kernels.gguf.cuda_moe import Mlp
from vllm.kernels.gguf.hand_over import Hosted, Mailbox, Team
from vllm.kernels.gguf.panels import PackedWeight

ON_A_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_A_GPU else "cpu")
HOST, CPUS = Kernels("cpu", int8_inputs=True), tuple(os.sched_getaffinity(0))
HIDDEN, EXPERTS, TOP_K = 256, 5, 3
pytestmark = [
    pytest.mark.xdist_group("hand-over"),
    pytest.mark.skipif(not native.library_path("scalar").exists(), reason="not built"),
]


def emulate(change):
    """The emulated kernels hold the GIL, so the host's threads must not need it."""
    if not ON_A_GPU:
        from tools.check.rehearsal.kernels import emulated_cuda

        library = ctypes.PyDLL(emulated_cuda())
        change(cuda_library, "library", lambda: library)
        change(cuda_library, "stream_of", lambda device: 0)
        change(torch.Tensor, "pin_memory", torch.Tensor.clone)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    emulate(monkeypatch.setattr)


def mailbox(threads=(2,), dtype=torch.float32, tokens=40):
    return Mailbox([Team(0, CPUS, n) for n in threads], tokens, HIDDEN, TOP_K, dtype)


def share(name="Q4_K", width=256):
    shapes = (width, HIDDEN), (width, HIDDEN), (HIDDEN, width)
    return Mlp(*(weight(HOST, name, EXPERTS, *shape)[0] for shape in shapes))


def batch(tokens, dtype=torch.float32):
    ids = torch.randint(-1, EXPERTS, (tokens, TOP_K), dtype=torch.int32)
    return torch.randn(tokens, HIDDEN).to(dtype), ids, torch.rand(tokens, TOP_K)


def directly(shares, x, ids, scales):
    total, part = torch.zeros(2, *x.shape)
    for weights in filter(None, shares):
        cpu.moe(x, *weights, ids, scales, part)
        total += part
    return total


def handed_over(hosted, *given):
    return hosted.moe(*(tensor.to(DEVICE) for tensor in given)).cpu()


@every_format
def test_each_type_gives_the_bits_of_a_direct_call(name):
    hosted = Hosted(mailbox(), [share(name)])
    for given in map(batch, (1, 7)):
        assert torch.equal(handed_over(hosted, *given), directly(hosted.shares, *given))


@pytest.mark.parametrize("dtype", ROUNDING)
def test_layers_take_turns_on_teams_with_more_threads_than_cores(dtype):
    box = mailbox((len(CPUS) + 62, 1, 3), dtype)
    layers = [share(), share("Q8_0", 96), share()], [None, share(), None], [None] * 3
    for tokens in (40, 1, 0, 2):
        for shares in layers:
            given = batch(tokens, dtype)
            out = handed_over(Hosted(box, shares), *given)
            assert torch.equal(out, directly(shares, *given).to(dtype))


def test_a_batch_beyond_the_mailbox_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        handed_over(Hosted(mailbox(tokens=2), [share()]), *batch(3))


def own_threads():
    names = Path("/proc/self/task").glob("*/comm")
    return {int(p.parent.name) for p in names if p.read_text() == "host experts\n"}


def test_threads_stay_on_their_cpus_and_end_with_the_mailbox():
    before = own_threads()
    box = Mailbox([Team(0, CPUS[-1:], 3)], 1, HIDDEN, TOP_K, torch.float32)
    started = own_threads() - before
    assert [os.sched_getaffinity(thread) for thread in started] == [{CPUS[-1]}] * 3
    assert os.sched_getaffinity(0) == set(CPUS)
    del box
    assert not own_threads() & started


def on_the_host(packed):
    factors = None if packed.factors is None else packed.factors.cpu()
    return PackedWeight(packed.data.cpu(), *packed[1:]).with_factors(factors)


@pytest.mark.parametrize("tokens, has_shared", [(1, True), (19, True), (5, False)])
def test_fused_moe_with_hosted_experts_adds_their_output(tokens, has_shared):
    torch.manual_seed(0)
    shape = make_moe_shape(num_local_experts=12)
    weights = shape.draw(drawn := Drawn(torch.bfloat16, DEVICE))
    weights = weights if has_shared else weights._replace(shared=None)
    experts = Mlp(*map(on_the_host, weights.routed))
    hosted = Hosted(mailbox(dtype=torch.bfloat16), [experts])
    stream, apart = drawn.stream(tokens, HIDDEN), weights._replace(routed=None)
    norm, with_hosted = drawn.norm(HIDDEN), apart._replace(hosted=hosted)
    (shared, _), routes, _ = fused_add_norm_moe(stream, norm, apart)
    (out, total), *_ = fused_add_norm_moe(stream, norm, with_hosted)
    out, x = out.cpu(), hosted.mailbox._memory[0][:tokens]
    normed = torch.rms_norm(total.float(), [HIDDEN], norm.gain.float(), norm.eps)
    assert_rows_close(x, normed.cpu(), 3 * ROUNDING[x.dtype])
    routed = directly([experts], x, *(tensor.cpu() for tensor in routes))
    assert routed.any() and torch.equal(out, (shared.cpu() + routed).to(out.dtype))
    shape = MoeShape.from_weights(with_hosted)
    assert shape.routing and run_moe_self_test(shape, out.dtype, DEVICE)


@pytest.mark.skipif(not ON_A_GPU, reason="the rehearsal has the faked graphs")
def test_a_graph_hands_over_at_each_replay():
    box = mailbox((2, 2))
    layers = [Hosted(box, [share(), share()]) for _ in range(20)]
    x, *routes = inputs = [tensor.to(DEVICE) for tensor in batch(2)]
    layers[0].moe(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [layer.moe(x, *routes) for layer in layers]
    for _ in range(50):
        torch._foreach_copy_(inputs, given := batch(2))
        graph.replay()
        for layer, out in zip(layers, results, strict=True):
            assert torch.equal(out.cpu(), directly(layer.shares, *given))


def without_the_threads():
    emulate(setattr)
    hosted = Hosted(mailbox(), [share()])
    hand_over.PATIENCE_SECONDS = 0.2
    hosted.mailbox.close()
    print("A result:", handed_over(hosted, *batch(1)))


def test_dead_threads_end_in_an_error():
    program = "from tests.kernels.test_hand_over import without_the_threads as f; f()"
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == (1 if ON_A_GPU else -signal.SIGABRT)
    assert "did not answer" in result.stderr and "A result" not in result.stdout
