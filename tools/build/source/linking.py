# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Links code from nvcc 12.8 so that it runs beside torch, and checks the result.

torch may be built for CUDA 13, whose runtime lays out `cudaDeviceProp` and others
differently. So each library gets a hidden copy of the 12.8 runtime that it was compiled
for. It shares with torch only what the driver owns, such as streams, and a handle of
cuBLAS. No cuBLAS is linked, so its one call goes to the library that torch has loaded.
"""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tools.build.cuda_toolkit import RELEASE
from tools.build.source.toolchain import Toolchain
from tools.build.upstream import BuildError

# These hold kernels.
KERNELS = ("_cuda.", "_C_stable_libtorch.", "_moe_C_stable_libtorch.")
# The system's C++ library may be older than the compiler's.
_HIDDEN_COPIES = "-static-libstdc++ -Wl,--exclude-libs,ALL"
# CUDA's runtime, and torch's C++ interface to it. Its stable C interface is safe.
_ACROSS_RUNTIMES = re.compile(r"(__)?cuda[A-Z]|(at|c10)::cuda::")
_LOAD = """
import ctypes, os, sys, torch
for path in sys.argv[1:]:
    ctypes.CDLL(path, os.RTLD_NOW)
"""


def _output(*command: str | Path, **settings: str) -> str:
    environment = os.environ | settings
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise BuildError(f"{Path(command[0]).name} failed: {cause}")
    return result.stdout


@dataclass(frozen=True)
class Torch:
    python: Path
    version: str
    cuda: str

    @classmethod
    def of(cls, python: Path) -> "Torch":
        script = "import torch; print(torch.__version__, torch.version.cuda)"
        version, cuda = _output(python, "-c", script).split()
        if cuda == "None":
            raise BuildError(
                f"torch {version} is not built for CUDA. Delete {python.parents[1]}, "
                "and unset UV_TORCH_BACKEND or set it to a CUDA build."
            )
        return cls(python, version, cuda)

    @property
    def has_our_cuda(self) -> bool:
        return self.cuda.partition(".")[0] == RELEASE.partition(".")[0]


def settings(toolchain: Toolchain) -> dict[str, str]:
    """For CMake."""
    return {
        "CUDA_cudart_LIBRARY": str(toolchain.file("lib/libcudart_static.a")),
        # torch's CMake also names libraries of the toolkit that nothing calls.
        "CMAKE_MODULE_LINKER_FLAGS": f"{_HIDDEN_COPIES} -Wl,--as-needed",
    }


def calls_across_runtimes(library: Path) -> list[str]:
    listing = ("nm", "--dynamic", "--demangle", "--undefined-only", library)
    names = (line.split(maxsplit=1)[1] for line in _output(*listing).splitlines())
    return [name for name in names if _ACROSS_RUNTIMES.match(name)]


def finish(prefix: Path, toolchain: Toolchain, torch: Torch) -> None:
    """Frees the libraries from this machine's folders, and checks that they can run."""
    libraries = sorted(prefix.rglob("*.so"))
    for library in libraries:
        _output(torch.python.with_name("patchelf"), "--remove-rpath", library)
        if not torch.has_our_cuda and (calls := calls_across_runtimes(library)):
            raise BuildError(
                f"{library} is compiled for CUDA {RELEASE}, but would call {calls[0]} "
                f"of CUDA {torch.cuda}. Build with a torch for CUDA {RELEASE}."
            )
    for name in KERNELS:
        library = next(path for path in libraries if path.name.startswith(name))
        code = _output(toolchain.file("bin/cuobjdump"), "--list-elf", library)
        if "sm_120" not in code:
            raise BuildError(f"{library} holds no sm_120 code.")
    # Binding every symbol needs a driver. The toolkit has one that does nothing.
    driver = str(toolchain.file("lib/stubs/libcuda.so"))
    _output(torch.python, "-c", _LOAD, *libraries, LD_PRELOAD=driver)
