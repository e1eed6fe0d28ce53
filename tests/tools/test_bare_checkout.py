# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
import subprocess
import sys

from tests.models import ROOT

# Without `site`, the link to the installed vLLM is not followed.
SCRIPT = """
import pathlib, sys, sysconfig
sys.path.append(sysconfig.get_path("purelib", vars={"base": sys.argv[1]}))
for path in pathlib.Path("vllm/kernels").rglob("*.py"):
    __import__(".".join(path.with_suffix("").parts))
assert sys.modules["vllm"].__file__ is None
assert not {"gguf", "transformers"} & set(sys.modules)
"""


def test_the_kernels_import_without_vllm():
    subprocess.run(
        [sys.executable, "-S", "-c", SCRIPT, sys.prefix], cwd=ROOT, check=True
    )
