# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the indexer does to its queries and keys before it multiplies them."""

from typing import NamedTuple

import torch


class KeyTransform(NamedTuple):
    """A layer norm of the key, then RoPE on the key and the queries.

    RoPE changes only the first `rope_width` of a head's `width` columns.
    """

    positions: torch.Tensor
    """int64 [num_tokens]: each token's row of `cos_sin`."""
    cos_sin: torch.Tensor
    """[max_positions, rope_width]: the cosines, then the sines."""
    weight: torch.Tensor
    """float32 [width], of the layer norm."""
    bias: torch.Tensor
    """float32 [width], of the layer norm."""
    eps: float
    interleaved: bool
    """Whether column 2i rotates with 2i + 1. If not, i does with i + rope_width / 2."""
