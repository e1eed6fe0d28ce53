# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prints each CUDA kernel's code size, registers and static shared memory."""

import argparse
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tools.build import cuda_toolkit

_RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
# A row of the section table: index, offset, size, ..., name.
_TEXT_SECTION = re.compile(
    r"^ *[\da-f]+ +[\da-f]+ +([\da-f]+) .*PROGBITS.* \.text\.(\S+)$", re.MULTILINE
)


class KernelResources(NamedTuple):
    name: str
    code_bytes: int
    registers: int
    shared_bytes: int
    """Static only. A launch may add dynamic shared memory."""
    stack_bytes: int


def _run_cuobjdump(option: str, library: Path, architecture: str) -> str:
    if (nvcc := cuda_toolkit.find_nvcc()) is None:
        raise SystemExit("Reading a library needs the CUDA toolkit's cuobjdump.")
    env = os.environ | {"PATH": f"{nvcc.parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["cuobjdump", option, "-arch", architecture, str(library)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"Cannot read {library}: {result.stderr.strip()}")
    return result.stdout


def read_kernels(library: Path, architecture: str) -> list[KernelResources]:
    """The kernels that `library` has machine code for, sorted by name."""
    sections = _TEXT_SECTION.findall(_run_cuobjdump("-elf", library, architecture))
    code_bytes = {name: int(size, 16) for size, name in sections}
    usage = _RESOURCES.findall(_run_cuobjdump("-res-usage", library, architecture))
    if not usage:
        raise SystemExit(f"{library} has no machine code for {architecture}.")
    return sorted(
        KernelResources(name, code_bytes[name], int(registers), int(shared), int(stack))
        for name, registers, stack, shared in usage
    )


def format_kernels(kernels: Sequence[KernelResources]) -> str:
    header = (
        "| Kernel | Code, bytes | Registers | Static shared, bytes | Stack, bytes |"
    )
    lines = [header, "| --- " * 5 + "|"]
    for name, *values in kernels:
        lines.append(f"| {name} | {' | '.join(f'{value:,}' for value in values)} |")
    total_bytes = sum(kernel.code_bytes for kernel in kernels)
    lines.append(f"| All {len(kernels)} | {total_bytes:,} | | | |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("library", type=Path, nargs="?", help="default: the installed _cuda.so")
    add("--arch", default="sm_120", help="default: %(default)s")
    args = parser.parse_args()
    if (library := args.library) is None:
        from vllm.kernels.common.cuda_library import LIBRARY

        library = LIBRARY
    print(format_kernels(read_kernels(library, args.arch)))


if __name__ == "__main__":
    main()
