# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs one rank of our b12x collectives through b12x's own Python and compiler.

Only the bottom is faked: the device, the peers, and the launch of a compiled kernel.
For each `Class:ranks`, it prints the launches of a call, eager and in a capture.
"""

import contextlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from b12x._lib import program_cache
from b12x._lib.compile_plan import CompiledCuTeProgram
from b12x.comm.pcie import pcie_dma, pcie_oneshot, pcie_twoshot_bf16
from torch.overrides import TorchFunctionMode

from tools.check.rehearsal import card
from vllm.distributed.collectives import b12x_pcie
from vllm.distributed.collectives.collective import Rank
from vllm.distributed.collectives.results import Group

GPU = torch.device("cuda", 0)
PROPERTIES = SimpleNamespace(
    **vars(card.PROPERTIES), uuid="0", shared_memory_per_multiprocessor=102_400
)


class HostAsGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__:
            return GPU
        kwargs = {k: v for k, v in (kwargs or {}).items() if k != "device"}
        return function(*args, **kwargs)


def launches(kind, ranks):
    launched, capturing, ipc = [], mock.Mock(return_value=False), mock.Mock()
    ipc.cudaMalloc.return_value = ipc.cudaIpcOpenMemHandleBytes.return_value = 1 << 32
    ipc.cudaIpcGetMemHandleBytes.return_value = b"handle"
    stream = mock.Mock(cuda_stream=0)
    answers = {
        "is_available": True,
        "current_device": 0,
        "get_device_properties": PROPERTIES,
        "get_device_capability": card.CAPABILITY,
        "get_device_name": card.NAME,
        "memory_allocated": 0,
        **dict.fromkeys(("device", "stream"), contextlib.nullcontext()),
        **dict.fromkeys(("current_stream", "Stream", "Event"), stream),
        **dict.fromkeys(("synchronize", "set_device")),
    }
    cuda = {name: mock.Mock(return_value=value) for name, value in answers.items()}
    with contextlib.ExitStack() as stack:
        for owner, fakes in {
            torch.cuda: cuda | {"is_current_stream_capturing": capturing},
            dist: {"get_rank": lambda group: 0, "get_world_size": lambda group: ranks},
            program_cache: {"stack_limit_bytes": lambda: 1024},
            pcie_oneshot: {"_broadcast_gather_object": lambda own, _: ranks * [own]},
            CompiledCuTeProgram: {
                "__call__": lambda kernel, *_: launched.append(kernel)
            },
        }.items():
            stack.enter_context(mock.patch.multiple(owner, **fakes))
        for module in (pcie_oneshot, pcie_twoshot_bf16, pcie_dma):
            stack.enter_context(mock.patch.object(module, "CudaRTLibrary", lambda: ipc))
        stack.enter_context(HostAsGpu())
        rank = Rank(Group(tuple(range(ranks))), mock.Mock(), GPU, None)
        collective, counts = kind(rank), set()
        sizes = kind.get_sizes(rank.group)
        for capturing.return_value in (False, True, False):
            for tokens in sizes[:: 1 + len(sizes) // 200 * 100]:
                launched.clear()
                x = rank.zeros(tokens)
                total = collective.all_reduce(x)
                assert total.shape == x.shape and total.data_ptr() != x.data_ptr()
                counts.add(len(launched))
    return sorted(counts)


if __name__ == "__main__":
    cases = (case.split(":") for case in sys.argv[1:])
    print(json.dumps([launches(getattr(b12x_pcie, k), int(n)) for k, n in cases]))
