# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Norms, RoPE and routing. Only a CPU calls these; a GPU runs upstream's own."""

from vllm.kernels.layer.cpu import Routing
from vllm.kernels.layer.operations.norms import add_rms_norm, rms_norm
from vllm.kernels.layer.operations.rope import rope
from vllm.kernels.layer.operations.route import route

__all__ = ["Routing", "add_rms_norm", "rms_norm", "rope", "route"]
