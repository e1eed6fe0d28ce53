# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`check --deep` finds a bad scale wherever a format keeps it."""

import pytest
import torch

from vllm.kernels.gguf import reference
from vllm.transformers_utils.gguf.format.header import Tensor
from vllm.transformers_utils.gguf.format.scales import bad_blocks
from vllm.utils.gguf_formats import BY_NAME


# Every scale of NVFP4 is finite.
@pytest.mark.parametrize(
    "name", [n for n, f in BY_NAME.items() if not f.is_float and n != "NVFP4"]
)
def test_one_bad_block_among_good_ones(name, tmp_path):
    format = BY_NAME[name]
    blocks = reference.random_blocks(format, 500, format.block_values)
    if name == "MXFP4":
        blocks[7, 0] = 255
    else:
        reference.set_scales(blocks[7:8], format, torch.full((1, 2), torch.inf))
    blocks.numpy().tofile(path := tmp_path / "blocks")
    tensor = Tensor("t", format.id, (500, format.block_values), str(path), 0)
    assert bad_blocks(tensor, lambda size: None) == (1, 7)
