# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`make source-wheel`: compiles the full tree, upstream's kernels included."""
