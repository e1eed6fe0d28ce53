# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A quantized tensor's name changes only at its end."""

from functools import partial

import gguf
import numpy as np
import pytest

from vllm_gguf_plugin import weight_utils
from vllm_gguf_plugin.weights_adapter.diffusion import base

Type = gguf.GGMLQuantizationType
ITERATORS = {
    "language": partial(
        weight_utils.gguf_quant_weights_iterator, gguf_to_hf_name_map=None
    ),
    "diffusion": base.gguf_quant_weights_iterator,
}


@pytest.mark.parametrize("model", ITERATORS)
def test_a_module_named_after_weights_keeps_its_name(tmp_path, model):
    tensors = {
        "indexer.weights_proj.weight": Type.Q8_0,
        "indexer.wk.weight": Type.Q8_0,
        "weight_norm.weight": Type.F32,
    }
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for name, kind in tensors.items():
        blocks = gguf.quantize(np.ones((2, 32), np.float32), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    assert {name for name, _ in ITERATORS[model](str(tmp_path / "m.gguf"))} == {
        "indexer.weights_proj.qweight",
        "indexer.weights_proj.qweight_type",
        "indexer.wk.qweight",
        "indexer.wk.qweight_type",
        "weight_norm.weight",
    }
