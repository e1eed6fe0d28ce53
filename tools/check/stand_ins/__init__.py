# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Stand-ins for upstream's compiled CUDA operations.

The rehearsal needs them because it has no GPU, and the GPU kit because it has no room
for upstream's libraries. They check nothing of upstream's kernels.
"""
