# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The indexer's selection, and latent attention over what it selects.

`ops` is the interface. A paged cache is [blocks, block size, width], with any strides
on its first two axes. One with 1-byte elements holds the rows of `fp8_row`.
"""
