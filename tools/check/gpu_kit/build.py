# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes dist/gpu-kit.tar.xz, from the installed engine and this checkout."""

import argparse
import importlib.metadata
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import vllm
from tools.build.upstream import ROOT, BuildError
from tools.check.gpu_kit import baseline, libraries
from tools.check.gpu_kit.comparison import BASELINE

ARCHIVE = ROOT / "dist/gpu-kit.tar.xz"
MOST_BYTES = 55 << 20
_PYTHON, _PLATFORM = "3.12", "x86_64-manylinux_2_31"
_OURS = (
    *("LICENSE", "NOTICE", "pyproject.toml", "upstream.toml"),
    *("benchmarks", "csrc", "tools"),
    *("tests/conftest.py", "tests/fixtures", "tests/interpreter", "tests/kernels"),
    *("tests/engine", "tests/models.py", "tests/ordinary.py"),
)
_OF_THE_ENGINE = ("**/*.py", "**/*.jinja", "kernels/**/*.so")
# A fixture takes 3 to 5 MB, and does not compress. These two are closest to glm5.
_OMITTED_FIXTURES = "deepseek_v32", "glm5_topk128"
_NOT_NEEDED = shutil.ignore_patterns("__pycache__", "*.pyi")
# Of upstream: models that no GGUF file resolves to, and attention kernels that need
# NVIDIA's CuTe DSL, which the kit lacks.
_NEVER_IMPORTED = (
    *("models/beam", "models/dots3_note", "models/minimax_m3", "models/mistral"),
    *("models/muse_spark", "models/qwen3_5", "models/qwen4_exp", "models/zaya"),
    *("models/inkling", "models/nemotron_shortcut", "models/kimi_k3/amd"),
    "models/kimi_k3/nvidia/specialized_decode",
    *("third_party/fmha_sm100", "third_party/tml_fa4", "vllm_flash_attn/cute"),
)
# Of the packages: what only a build needs, and pillow's fonts, colour profiles, AVIF
# and WebP.
_UNUSED = (
    *("*.a", "_imagingft*", "*harfbuzz*", "*freetype*", "libbrotli*", "libpng*"),
    *("_imagingcms*", "liblcms*", "*avif*.so*", "*webp*.so*", "libsharpyuv*"),
)
_UNUSED_FOLDERS = (
    *("tvm_ffi/3rdparty/libbacktrace", "tvm_ffi/src"),
    *("mistral_common/data", "pycountry/locales", "sentencepiece/package_data"),
)
# These carry their symbols. `strip` can break others, whose paths are patched.
_STRIPPED = (
    *("aiohttp", "frozenlist", "multidict", "propcache", "uvloop", "blake3", "cbor2"),
    *("ijson", "jiter", "openai_harmony", "rpds", "watchfiles"),
)
_XZ = [
    {"id": lzma.FILTER_X86},
    {"id": lzma.FILTER_LZMA2, "dict_size": 64 << 20, "nice_len": 273, "pb": 0},
]


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=_NOT_NEEDED)
    else:
        shutil.copy(source, target)


def _add_engine(kit: Path) -> None:
    engine, release = Path(vllm.__path__[0]), importlib.metadata.distribution("vllm")
    if not (engine / "kernels/gguf/_cuda.so").exists():
        raise BuildError("The install has no CUDA kernels. See docs/building.md.")
    for path in (path for files in _OF_THE_ENGINE for path in engine.glob(files)):
        _copy(path, kit / "vllm" / path.relative_to(engine))
    for folder in _NEVER_IMPORTED:
        shutil.rmtree(kit / "vllm" / folder)
    libraries.write_modules(kit)
    (info := kit / "vllm.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {release.version}\n")
    (info / "entry_points.txt").write_text(release.read_text("entry_points.txt") or "")


def _add_packages(folder: Path) -> None:
    """At the versions that our tests have run with."""
    lines = (ROOT / "requirements/gpu-kit.txt").read_text().splitlines()
    names = [line for line in lines if not line.startswith("#")]
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
    command += [
        "--only-binary",
        ":all:",
        "--link-mode",
        "copy",
        "--target",
        str(folder),
    ]
    command += ["--python-version", _PYTHON, "--python-platform", _PLATFORM]
    command += [f"{name}=={importlib.metadata.version(name)}" for name in names]
    subprocess.run(command, check=True)
    shutil.rmtree(folder / "bin")  # its scripts name this machine's Python
    for name in _UNUSED_FOLDERS:
        shutil.rmtree(folder / name)
    for path in {path for pattern in _UNUSED for path in folder.rglob(pattern)}:
        path.unlink()
    binaries = (path for name in _STRIPPED for path in (folder / name).rglob("*.so"))
    subprocess.run(["strip", "--strip-unneeded", *binaries], check=True)


def assemble(kit: Path) -> None:
    for name in _OURS:
        _copy(ROOT / name, kit / name)
    for name in _OMITTED_FIXTURES:
        shutil.rmtree(kit / "tests/fixtures" / name)
    _copy(ROOT / "tools/check/gpu_kit/run", kit / "run")
    (kit / "tests/__init__.py").touch()  # or an installed package `tests` would win
    _add_engine(kit)
    _add_packages(kit / "packages")


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline",
        type=baseline.resolve_commit,
        metavar="COMMIT",
        help="also pack this commit's kernels, to time its fused layer in the same run",
    )
    commit = parser.parse_args().baseline
    ARCHIVE.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ARCHIVE.parent) as folder:
        assemble(kit := Path(folder, "gpu-kit"))
        if commit:
            baseline.export_sources(commit, kit / BASELINE.name)
            baseline.build_library(kit / BASELINE.name)
        with (
            lzma.open(partial := Path(folder, ARCHIVE.name), "w", filters=_XZ) as file,
            tarfile.open(fileobj=file, mode="w") as archive,
        ):
            archive.add(kit, kit.name, filter=_without_owner)
        if (size := partial.stat().st_size) > MOST_BYTES:
            raise BuildError(
                f"The kit takes {size:,} bytes, of {MOST_BYTES:,} allowed."
            )
        os.replace(partial, ARCHIVE)
    print(f"Wrote {ARCHIVE}: {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
