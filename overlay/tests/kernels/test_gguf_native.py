# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The C++ kernels, as the target `gguf_kernels` builds and installs them."""

import pytest
import torch

from vllm.kernels.common import native
from vllm.kernels.sparse_mla import ops, reference
from vllm.kernels.sparse_mla.context import Context


@pytest.mark.skip_global_cleanup
def test_each_vector_level_of_this_processor_attends(monkeypatch):
    torch.manual_seed(0)
    cache, q = torch.randn(3, 16, 80), torch.randn(1, 4, 80)
    requests, lengths = torch.tensor([[0], [40]]).int()
    context = Context(requests, lengths, torch.tensor([[2, 0, 1]]).int(), 40)
    rows = reference.visible_rows(cache, context, 0)
    for level in native.supported_levels():
        monkeypatch.setenv(native.SETTING, level)
        out = ops.attend(q[..., :64], q[..., 64:], cache, context, None, 0.1)
        torch.testing.assert_close(out[0], reference.attend(q[0], rows, 64, 0.1))
