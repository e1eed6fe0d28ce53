# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The fused decode blocks of a decoder layer: `attention` and `moe`.

Each is a chain of CUDA launches, and an all-reduce follows each.
"""
