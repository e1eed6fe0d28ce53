# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""No module of ours imports one of a higher layer, not even inside a function."""

import subprocess
import sys
import sysconfig

import pytest

from tests.design.sources import ROOT, imports, python_files

GGUF = "vllm/transformers_utils/gguf/"
# Lowest first. A file belongs to the longest of these paths that it starts with.
LAYERS = (
    "vllm/moved_names.py",
    "vllm/utils/",
    "vllm/kernels/common/",
    "vllm/kernels/",
    f"{GGUF}constants.py",
    f"{GGUF}errors.py",
    f"{GGUF}cache.py",
    f"{GGUF}format/",
    f"{GGUF}sources/",
    f"{GGUF}tokenizers/",
    f"{GGUF}configs/",
    f"{GGUF}planning/",
    f"{GGUF}adapters/",
    f"{GGUF}resolve.py",
    f"{GGUF}__init__.py",
    "vllm/platforms/",
    "vllm/distributed/",
    "vllm/v1/attention/",
    "vllm/model_executor/layers/",
    "vllm/model_executor/models/",
    "vllm/model_executor/model_loader/",
    "vllm/lora/",
    "vllm/config/",
    "vllm/v1/worker/",
    "vllm/v1/metrics/",
    "vllm/v1/engine/",
    "vllm/plugins/",
    "vllm/renderers/",
    "vllm/entrypoints/",
    "vllm/engine/",
    "vllm/retired/",
    "tools/__init__.py",
    "tools/build/",
    "tools/check/",
    "tools/submit/",
    "tools/build/source/",
    "tools/",
    "benchmarks/",
    "examples/",
    "tests/",
)
FILES = python_files("vllm", "tools", "benchmarks", "examples", "tests")


def height(name):
    starts = [start for start in LAYERS if name.startswith(start)]
    assert starts, f"Give {name} a place in LAYERS"
    return LAYERS.index(max(starts, key=len))


def file_of(dotted):
    """Our file that defines a module or a name in one. None for others' files."""
    path = dotted.replace(".", "/")
    for stem in (path, path.rpartition("/")[0]):
        for name in (f"{stem}.py", f"{stem}/__init__.py"):
            if name in FILES:
                return name
    return None


def higher_imports(name, text):
    own, imported = height(name), {file_of(full) for _, full in imports(name, text)}
    return sorted(other for other in imported if other and height(other) > own)


def test_no_module_imports_a_higher_one():
    ours = {name: text for name, text in FILES.items() if not name.startswith("tests/")}
    found = {name: higher_imports(name, text) for name, text in ours.items()}
    assert {name: higher for name, higher in found.items() if higher} == {}


def test_each_layer_has_files():
    assert set(map(height, FILES)) == set(range(len(LAYERS)))


@pytest.mark.parametrize(
    "name, text",
    [
        ("vllm/kernels/common/new.py", "import vllm.kernels.gguf.ops"),
        ("vllm/kernels/common/new.py", "def f():\n from vllm.kernels.gguf import ops"),
        (f"{GGUF}format/new.py", "from ..planning.plan import LoadPlan"),
        (f"{GGUF}format/new.py", "from vllm.transformers_utils.gguf import GGUFError"),
        ("vllm/entrypoints/new.py", "from tools.check.server import serve"),
        ("tools/build/new.py", "from tools.submit import manifest"),
        ("benchmarks/new.py", "from tests.models import ROOT"),
    ],
)
def test_an_import_of_a_higher_layer_is_found(name, text):
    assert len(higher_imports(name, text)) == 1
    assert not higher_imports("tests/new.py", text.replace("..", "vllm."))


# Without `site`, the installed vLLM cannot be imported. Other packages come last.
LIGHT_IMPORT = f"""
import sys
sys.path.append({sysconfig.get_path("purelib")!r})
import vllm.transformers_utils.gguf as gguf
print(*(name for name in sys.modules if name.startswith(gguf.__name__ + ".")))
"""


def test_the_gguf_package_brings_in_no_higher_subfolder():
    """Python runs its `__init__.py` before any module of a subfolder."""
    command = [sys.executable, "-S", "-c", LIGHT_IMPORT]
    loaded = subprocess.check_output(command, cwd=ROOT, text=True).split()
    highest = max(height(file_of(module)) for module in loaded)
    assert LAYERS[highest] == f"{GGUF}sources/"
