# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes the place of upstream's CUDA libraries, which are ten times the kit's size.

Their operations keep their schemas, which vLLM's compiler passes need. Those that our
models launch get a stand-in, and any other one raises when it is called.
"""

import importlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from tools.check.rehearsal.libraries import load_absent_driver
from tools.check.stand_ins import addresses, registry

MODULES = (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
)
# These take no tensor that is on a GPU.
_ON_THE_HOST: dict[str, Callable[..., object]] = {
    "_C::get_cuda_view_from_cpu_tensor": addresses.seen_from_the_gpu,
    "_C_cache_ops::swap_blocks_batch": addresses.swap_blocks_batch,
    "_C::cutlass_scaled_mm_supports_fp8": lambda capability: False,
    "_C::cutlass_scaled_mm_supports_block_fp8": lambda capability: False,
    "_C::cutlass_scaled_mm_supports_fp4": lambda capability: False,
    "_C::cutlass_group_gemm_supported": lambda capability: False,
}


def define(schemas: Iterable[str]) -> None:
    for schema in schemas:
        name, bracket, rest = schema.partition("(")
        torch.library.define(name, bracket + rest)
        if name in _ON_THE_HOST:
            torch.library.impl(name, "CompositeExplicitAutograd", _ON_THE_HOST[name])
        elif name in registry.STAND_INS:
            torch.library.impl(name, "CUDA", registry.STAND_INS[name])


def _schemas() -> set[str]:
    """torch prints a written tensor in a form that it cannot read back."""
    every = map(str, torch._C._jit_get_all_schemas())
    return {re.sub(r"\(\$\d+! -> \)", "!", text) for text in every if text[0] == "_"}


def write_modules(tree: Path) -> None:
    """Loads each real library, and writes a module that defines the same operations."""
    load_absent_driver()
    folder = Path(importlib.import_module("vllm").__path__[0]).parent
    for module in MODULES:
        path, before = Path(*module.split(".")), _schemas()
        torch.ops.load_library(folder / path.with_suffix(".abi3.so"))
        schemas = json.dumps(sorted(_schemas() - before), indent=4)
        text = f"from {__name__} import define\n\ndefine({schemas})\n"
        (tree / path).with_suffix(".py").write_text(text)
