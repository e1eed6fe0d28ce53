# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The descriptions of the formats, and of the structures that csrc/ takes."""

import dataclasses
import re
from pathlib import Path

import pytest
import triton

from vllm.kernels.common import native
from vllm.kernels.gguf import triton_block
from vllm.kernels.layer.cpu import Routing
from vllm.utils.gguf_formats import BY_NAME, Format, Numbers

HEADERS = Path(__file__).parents[2] / "csrc/gguf"


def test_fields_must_fill_their_block():
    with pytest.raises(ValueError, match="Q8_0 take 34 bytes, not 36"):
        dataclasses.replace(BY_NAME["Q8_0"], block_bytes=36)


def test_a_format_may_state_its_scales_and_no_fields():
    assert Format("Q6_K", 14, 256, 210, 16, (208,)) == BY_NAME["Q6_K"]


@pytest.mark.parametrize("name", [n for n, f in BY_NAME.items() if not f.is_float])
def test_cpp_declares_the_same_fields(name):
    source = "".join(path.read_text() for path in HEADERS.glob("*formats.h"))
    source = re.sub("//.*", "", source).replace("Float16", "Numbers<16, 1>")
    body = re.search(rf"struct {name} {{.*?struct Fields {{(.*?)}}", source, re.S)[1]
    declared = [
        (field, Numbers(int(bits), int(length)))
        for bits, length, fields in re.findall(r"Numbers<(\d+), (\d+)> (.*);", body)
        for field in fields.split(", ")
    ]
    assert declared == list(BY_NAME[name].fields.items())


def test_reordered_fields_change_tritons_cache_key(monkeypatch):
    def key():
        return triton.constexpr_function(triton_block.format_named.fn).cache_key

    before, format = key(), BY_NAME["Q6_K"]
    fields = {name: format.fields[name] for name in ("high", "low", "scales", "d")}
    monkeypatch.setitem(BY_NAME, "Q6_K", dataclasses.replace(format, fields=fields))
    assert key() != before


@pytest.mark.parametrize("kind", [native.Array, native.Packed, native.Context, Routing])
def test_a_structure_refuses_a_misspelt_field(kind):
    with pytest.raises(AttributeError, match="widht"):
        kind(widht=1)
