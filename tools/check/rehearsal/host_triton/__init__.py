# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A Triton backend that runs kernels on the host, as C++.

Triton's interpreter takes minutes over vLLM's warm-up, gets bfloat16 wrong, and skips
the JIT. Here Triton's own front end specializes and caches each kernel as for a GPU,
and its first IR is translated: each operation to a loop, one program after another.
"""
