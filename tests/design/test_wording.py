# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Each source file states its licence, and a word with four meanings stays retired."""

import re

import pytest

from tests.design.sources import texts

SOURCE = (".py", ".h", ".cpp", ".cu", ".cuh", ".cmake", "CMakeLists.txt")
LICENCE = re.compile(
    r"(#!.*\n)?(#|//) SPDX-License-Identifier: Apache-2\.0\n"
    r"(#|//) SPDX-FileCopyrightText: Copyright contributors to the vLLM project\n"
)
# These exist to keep the released names working, or to test that.
ALIASES = (
    "patches/0022-keep-released-names.patch",
    "tests/compatibility/",
    "tests/design/test_wording.py",
    "vllm/moved_names.py",
    "vllm/retired/",
)
# Elsewhere, only a line that says so may name one.
SAYS_SO = re.compile(r"former|released|/portable/__init__\.py", re.I)


def without_licence(files):
    return [
        name
        for name, text in files.items()
        if (name.endswith(SOURCE) or text.startswith("#!")) and not LICENCE.match(text)
    ]


def lines_with_the_retired_word(files):
    return [
        f"{name}: {line.strip()}"
        for name, text in files.items()
        if not name.startswith(ALIASES)
        for line in (name, *text.splitlines())
        if "portable" in line.lower().replace("importable", "")
        and not SAYS_SO.search(line)
    ]


def test_each_source_file_starts_with_the_spdx_lines():
    assert without_licence(texts()) == []


@pytest.mark.parametrize("name", ["setup.py", "csrc/arrays.h", "tools/rehearse"])
def test_a_missing_spdx_line_is_found(name):
    text = re.sub(".*SPDX-FileCopyrightText.*\n", "", texts()[name])
    assert without_licence({name: text}) == [name]


def test_portable_occurs_only_in_released_names():
    assert lines_with_the_retired_word(texts()) == [], (
        "Say generic (needs no DeepGEMM), CPU-only, common (shared kernel code) or "
        "scalar (C++ without vector instructions)"
    )


@pytest.mark.parametrize(
    "files", [{"docs/new.md": "A Portable kernel."}, {"vllm/portable_ops.py": ""}]
)
def test_a_new_use_of_the_word_is_found(files):
    assert len(lines_with_the_retired_word(files)) == 1
