# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles every Triton kernel for a GPU that need not be here, at GLM-5's TP=8 shapes.

Each declared operation runs on tensors without storage, so this compiles what its real
launcher would launch. It prints a line of JSON for each kernel.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from vllm.kernels.common.batch import Batch
from vllm.kernels.common.model_shape import GLM_5_RANK, ModelShape
from vllm.kernels.common.operation import Operation, all_uses
from vllm.kernels.gguf.operations.moe import Moe
from vllm.kernels.gguf.panels import PackedWeight
from vllm.kernels.gguf.samples import RandomWeight, Shape
from vllm.kernels.sparse_mla.shard import EXCHANGED_TOKENS
from vllm.transformers_utils.gguf.planning.context_parallel import default_block_size
from vllm.utils.gguf_formats import BY_NAME

BLOCK = GLM_5_RANK.block_size
_META = torch.device("meta")
_MOST_REQUESTS = 32


class AbsentGpu:
    """As much of a driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def weight(name: str, rows: int, columns: int, *stack: int) -> PackedWeight:
    return RandomWeight(Shape.of(name, rows, columns), _META, *stack).packed


def operations_of(*models: ModelShape, package: str = "") -> list[Operation]:
    """Those that a GPU runs for these models, with either cache. No shape repeats."""
    found = dict.fromkeys(
        use.operation
        for model in models
        for fp8_cache in (False, True)
        for use in all_uses(replace(model, fp8_cache=fp8_cache))
    )
    return [op for op in found if op.kernels.triton and package in op.__module__]


def launch(
    operation: Operation,
    tokens: int,
    dtype: torch.dtype = torch.bfloat16,
    length: int = GLM_5_RANK.max_length,
) -> None:
    """With contexts of that length, and with those that the indexer selects whole."""
    for longest in (length, GLM_5_RANK.top_k):
        batch = Batch(tokens, dtype, _META, longest, min(tokens, _MOST_REQUESTS))
        operation.run(operation.operands(batch))


def launch_all(formats: Iterable[str] = BY_NAME, package: str = "") -> None:
    """GLM-5's operations, and its experts and embedding in each of these formats."""
    of_glm_5 = operations_of(GLM_5_RANK, package=package)
    for operation in of_glm_5:
        for tokens in operation.compiled_batches:
            launch(operation, tokens)
    divided = replace(GLM_5_RANK, context_ranks=8, block_size=default_block_size(8))
    for operation in operations_of(divided, package=package):
        for tokens in (1, EXCHANGED_TOKENS) if operation not in of_glm_5 else ():
            launch(operation, tokens)
    for operation in {type(operation): operation for operation in of_glm_5}.values():
        for dtype in (torch.float16, torch.float32):
            launch(operation, operation.compiled_batches[0], dtype)
    # Experts take the tiles that need the most shared memory.
    models = (replace(GLM_5_RANK, embedding=f, inward=f, outward=f) for f in formats)
    for operation in operations_of(*models, package=package):
        if operation not in of_glm_5:
            for tokens in (1, max(operation.compiled_batches)):
                launch(operation, tokens)


def launch_moe(inward: str, outward: str, tokens: int, dtype: torch.dtype) -> None:
    for use in Moe.uses(replace(GLM_5_RANK, inward=inward, outward=outward)):
        launch(use.operation, tokens, dtype)


def launch_packed(formats: Iterable[str] = BY_NAME) -> None:
    launch_all(formats, package="gguf")


def launch_sparse(
    tokens: int,
    dtype: torch.dtype,
    length: int = GLM_5_RANK.max_length,
    heads: int = GLM_5_RANK.heads,
) -> None:
    model = replace(GLM_5_RANK, heads=heads)
    for operation in operations_of(model, package="sparse_mla"):
        launch(operation, tokens, dtype, length)


def describe(
    kernel: Any, grid: tuple[int, ...], settings: dict[str, Any]
) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(
            re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True))
        )
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "input": kernel.src.signature[next(iter(kernel.src.signature))],
        "grid": grid,
        "settings": {k: v for k, v in settings.items() if not torch.is_tensor(v)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, help="such as 120, 90 or 80")
    parser.add_argument(
        "--formats", nargs="*", default=list(BY_NAME), help="besides those of GLM-5"
    )
    args = parser.parse_args()
    triton.runtime.driver.set_active(AbsentGpu(args.capability))
    run, seen = JITFunction.run, set()

    def compile_only(
        self: JITFunction, *args: Any, grid: Any, warmup: bool, **settings: Any
    ) -> None:
        kernel = run(self, *args, grid=grid, warmup=True, **settings)
        if (kernel.hash, grid) not in seen:
            seen.add((kernel.hash, grid))
            print(json.dumps(describe(kernel, grid, settings)), flush=True)

    JITFunction.run = compile_only
    launch_all(args.formats)


if __name__ == "__main__":
    main()
