# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds nvcc 12.8 for the CUDA kernels, or fetches it into the user's cache."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from tools.build import download

RELEASE = "12.8"
SETTING = "VLLM_GGUF_NVCC"
# PyPI has ptxas at this release, but not nvcc.
PACKAGES = ("cuda-nvcc-impl", "cuda-cudart-static", "cuda-cuobjdump", "cuda-nvdisasm")


def _prefix() -> Path:
    return download.cache() / f"cuda-{RELEASE}"


def release(nvcc: Path) -> str | None:
    try:
        output = subprocess.run([nvcc, "--version"], capture_output=True, text=True)
    except OSError:
        return None
    match = re.search(r"release (\d+\.\d+)", output.stdout)
    return match[1] if match else None


def _installed() -> Iterator[Path]:
    homes = os.getenv("CUDA_HOME"), f"/usr/local/cuda-{RELEASE}", _prefix()
    yield from (Path(home, "bin/nvcc") for home in homes if home)
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)


def fetch(what: str, prefix: Path, packages: list[str]) -> None:
    """Installs conda-forge's `packages`, if there is a program to do that."""
    if manager := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None):
        print(f"Fetching {what} into {prefix}", file=sys.stderr)
        command = [manager, "create", "--quiet", "--yes", "--prefix", str(prefix)]
        command += ["--override-channels", "--channel", "conda-forge", *packages]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            shutil.rmtree(prefix, ignore_errors=True)


def find_nvcc() -> Path | None:
    """The compiler, or None after saying why there is none."""
    if (chosen := os.getenv(SETTING)) == "none":
        reason = f"{SETTING} is none"
    elif chosen:
        if release(Path(chosen)) is None:
            raise SystemExit(f"{chosen} is not nvcc. Correct or unset {SETTING}.")
        return Path(chosen).absolute()
    else:
        if not any(release(nvcc) == RELEASE for nvcc in _installed()):
            packages = [f"{package}={RELEASE}" for package in PACKAGES]
            fetch(f"nvcc {RELEASE} and ccache", _prefix(), [*packages, "ccache"])
        if nvcc := next((n for n in _installed() if release(n) == RELEASE), None):
            return nvcc
        reason = (
            f"nvcc {RELEASE} was not found. Install it, or micromamba to fetch it, or "
            f"name another nvcc in {SETTING}"
        )
    message = "The CUDA kernels are not built, and Triton's will serve decode"
    print(f"warning: {message}: {reason}.", file=sys.stderr)
    return None


def find_ccache() -> str | None:
    """The ccache that was fetched with nvcc, or else the one on the path."""
    return shutil.which("ccache", path=_prefix() / "bin") or shutil.which("ccache")


if __name__ == "__main__":
    print(find_nvcc() or "")


def get_ccache_environment(source_directory: Path) -> dict[str, str]:
    """With relative paths, all checkouts share ccache's objects.

    Its depend mode hashes whole headers, so it sees the code of every GPU architecture.
    """
    return {
        "CCACHE_BASEDIR": str(source_directory),
        "CCACHE_NOHASHDIR": "1",
        "CCACHE_DEPEND": "1",
    }
