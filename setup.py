# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Builds a complete `vllm` distribution: the pinned release, our files, our kernels."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py
from setuptools_scm import ScmVersion, get_version

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools.build import compose, cuda_toolkit, upstream
from tools.build.upstream import ROOT


class ComposeTree(build_py):
    """Fills the build folder. An editable install links to our files instead."""

    def run(self) -> None:
        tree = Path(self.build_lib).resolve()
        compose.compose(tree, self.distribution.get_version())
        if compiled := os.getenv(compose.COMPILED):
            compose.take_compiled(Path(compiled), tree)
            return
        build_directory = str(ROOT / "build/cmake")
        nvcc = cuda_toolkit.find_nvcc()
        options = [
            f"-DGGUF_NVCC={nvcc or ''}",
            f"-DCMAKE_CXX_COMPILER_LAUNCHER={cuda_toolkit.find_ccache() or ''}",
        ]
        environment = os.environ | cuda_toolkit.get_ccache_environment(ROOT)
        # A cached configuration would name the tools of an earlier build environment.
        for step in (
            [
                "--fresh",
                "-G",
                "Ninja",
                "-S",
                str(ROOT),
                "-B",
                build_directory,
                *options,
            ],
            ["--build", build_directory],
            ["--install", build_directory, "--prefix", str(tree)],
        ):
            subprocess.run(["cmake", *step], env=environment, check=True)

    def get_outputs(self, include_bytecode: bool = True) -> list[str]:
        files = Path(self.build_lib, "vllm").rglob("*")
        return [str(path) for path in files if path.is_file()]

    def get_output_mapping(self) -> dict[str, str]:
        return {str(self.build_lib / path): str(path) for path in compose.our_files()}


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


def local_version(scm: ScmVersion) -> str:
    parts = ["+gguf", (scm.node or "")[:10], "dirty" if scm.dirty else None]
    parts.append("source" if os.getenv(compose.COMPILED) else None)
    return ".".join(part for part in parts if part)


def requirements(name: str) -> list[str]:
    return (ROOT / "requirements" / name).read_text().splitlines()


pinned = upstream.metadata()
setup(
    version=get_version(
        root=str(ROOT),
        version_scheme=lambda _: upstream.PIN["version"],
        local_scheme=local_version,
        fallback_version=upstream.PIN["version"] + "+gguf",
    ),
    install_requires=pinned.requirements + requirements("common.txt"),
    extras_require=pinned.extras | {"gguf-bench": requirements("bench.txt")},
    entry_points=pinned.entry_points,
    packages=["vllm"],
    include_package_data=False,
    distclass=BinaryDistribution,
    cmdclass={"build_py": ComposeTree},
    options={
        "bdist_wheel": {"py_limited_api": "cp312"},
        "editable_wheel": {"mode": "strict"},
    },
)
