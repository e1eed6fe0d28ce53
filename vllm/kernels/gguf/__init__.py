# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Matmul, embedding lookup and routed experts over packed GGUF weights.

`ops` is the interface. `panels` defines the layout that every kernel reads.
"""
