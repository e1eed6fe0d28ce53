# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Each part of upstream's build: whether it is compiled, borrowed or left out."""

import os
import subprocess
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tools.build.cuda_toolkit import RELEASE
from tools.build.upstream import BuildError, wheel

# CMake's targets whose sources are all in the tree. Each is also an install component.
TARGETS = (
    "gguf_kernels",
    "spinloop",
    "fs_io_C",
    "cumem_allocator",
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
)
# The release's wheel carries CUTLASS's headers, for kernels that it compiles on demand.
_CUTLASS = "vllm/third_party/fmha_sm100/cutlass/"
_CUTLASS_PROJECT = """\
set(CUTLASS_INCLUDE_DIR "${CMAKE_CURRENT_SOURCE_DIR}/include" CACHE PATH "")
set(CUTLASS_TOOLS_UTIL_INCLUDE_DIR
  "${CMAKE_CURRENT_SOURCE_DIR}/tools/util/include" CACHE PATH "")
"""


@dataclass(frozen=True)
class Download:
    """A project that upstream's CMake fetches from GitHub."""

    name: str
    setting: str
    """The variable with which upstream takes a local folder instead."""
    files: tuple[str, ...] = ()
    """Patterns for what it compiles to, in a wheel. Without any, it is only Python."""
    targets: tuple[str, ...] = ()
    """Without any, it has no kernel for sm_120 under nvcc 12.8."""


CUTLASS = Download("CUTLASS", "VLLM_CUTLASS_SRC_DIR")
# The only one that a GGUF model uses: for ordinary attention, and for dense MLA.
FLASH_ATTENTION = Download(
    "FlashAttention 2",
    "VLLM_FLASH_ATTN_SRC_DIR",
    ("vllm/vllm_flash_attn/_vllm_fa2_C.*",),
    ("_vllm_fa2_C",),
)
DEEP_GEMM = Download(
    "DeepGEMM", "DEEPGEMM_SRC_DIR", ("vllm/third_party/deep_gemm",), ("_deep_gemm_C",)
)
DOWNLOADS = (
    FLASH_ATTENTION,
    DEEP_GEMM,
    Download("FlashMLA", "FLASH_MLA_SRC_DIR", ("vllm/_flashmla_*",)),
    Download("DeepSelect", "DEEPSELECT_SRC_DIR", ("vllm/_deepselect_C.*",)),
    Download("FlashKDA", "FLASH_KDA_SRC_DIR", ("vllm/_flashkda_C.*",)),
    Download("MSA", "FMHA_SM100_SRC_DIR"),
    Download("tml-fa4", "TML_FA4_SRC_DIR"),
    Download("triton_kernels", "TRITON_KERNELS_SRC_DIR"),
)
# It comes with FlashAttention 2's source.
_FLASH_ATTENTION_3 = Download(
    "FlashAttention 3", "", ("vllm/vllm_flash_attn/_vllm_fa3_C.*",)
)


def reaches_github() -> bool:
    command = ["git", "ls-remote", "https://github.com/nvidia/cutlass.git", "HEAD"]
    try:
        return not subprocess.run(command, capture_output=True, timeout=30).returncode
    except subprocess.TimeoutExpired:
        return False


def _unpack_cutlass(folder: Path) -> None:
    if (project := folder / "CMakeLists.txt").exists():
        return
    with zipfile.ZipFile(wheel()) as archive:
        for name in archive.namelist():
            if name.startswith(_CUTLASS) and not name.endswith("/"):
                path = folder / name.removeprefix(_CUTLASS)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.read(name))
    if not folder.exists():
        raise BuildError(
            f"GitHub is not available, and {wheel()} has no {_CUTLASS}. Name a "
            f"checkout of CUTLASS in {CUTLASS.setting}."
        )
    project.write_text(_CUTLASS_PROJECT)


@dataclass(frozen=True)
class Choice:
    """What this build does about each download."""

    online: bool
    torch_has_our_cuda: bool
    """If not, it is the torch that the release's binaries were built for."""

    def __post_init__(self) -> None:
        if self.torch_has_our_cuda and not self.compiles(FLASH_ATTENTION):
            raise BuildError(
                f"GitHub is not available, and the release's {FLASH_ATTENTION.name} "
                f"does not run with this torch. Name a checkout in "
                f"{FLASH_ATTENTION.setting}."
            )

    def has(self, download: Download) -> bool:
        return self.online or download.setting in os.environ

    def obstacle(self, download: Download) -> str | None:
        """Why it is not compiled."""
        if not download.targets:
            return f"upstream builds none of it for sm_120 with nvcc {RELEASE}"
        if download is DEEP_GEMM and not self.torch_has_our_cuda:
            return f"it needs a torch for CUDA {RELEASE}"
        if not self.has(download):
            return f"GitHub is not available, and {download.setting} is not set"
        return None

    def compiles(self, download: Download) -> bool:
        return not self.obstacle(download)

    def targets(self) -> list[str]:
        more = [t for each in DOWNLOADS if self.compiles(each) for t in each.targets]
        return [*TARGETS, *more]

    def left_out(self) -> list[Download]:
        optional = (d for d in DOWNLOADS if d.files and d is not FLASH_ATTENTION)
        return [*filter(self.obstacle, optional), _FLASH_ATTENTION_3]

    def local_folders(self, work: Path) -> dict[str, str]:
        """The settings that keep CMake from fetching what it cannot, or need not."""
        empty = work / "not-fetched"
        # FlashMLA's CMake reads this file before it looks at the architecture.
        (empty / "flash_mla").mkdir(parents=True, exist_ok=True)
        if not (interface := empty / "flash_mla/flash_mla_interface.py").exists():
            interface.touch()
        folders = {d.setting: str(empty) for d in DOWNLOADS if not self.compiles(d)}
        if not self.has(CUTLASS):
            _unpack_cutlass(work / "cutlass")
            folders[CUTLASS.setting] = str(work / "cutlass")
        return folders

    def lines(self) -> Iterator[str]:
        yield f"Compiled: {', '.join(self.targets())}."
        fallback = "upstream's pin" if self.online else "the headers in the release"
        yield f"CUTLASS: {os.getenv(CUTLASS.setting, fallback)}."
        if obstacle := self.obstacle(FLASH_ATTENTION):
            yield f"Taken from the release: {FLASH_ATTENTION.name}, since {obstacle}."
        python = ", ".join(each.name for each in DOWNLOADS if not each.files)
        yield f"Taken from the release: the Rust front end, and the code of {python}."
        for each in self.left_out():
            yield f"Left out: {each.name}, since {self.obstacle(each)}."
