# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Where each token of a batch finds its context in a paged cache."""

from typing import NamedTuple

import torch


class Context(NamedTuple):
    requests: torch.Tensor
    """int32 [num_tokens]: the token's row of the block table."""
    lengths: torch.Tensor
    """int32 [num_tokens]: how many tokens it sees, itself included. 0 for padding."""
    block_table: torch.Tensor
    """int32 [num_requests, max_blocks]: each request's cache blocks, in order."""
    max_length: int
    """At least the largest of `lengths`. Known without waiting for the device."""
    arrivals: torch.Tensor | None = None
    """int32 [at least num_tokens], all zero. With these, Triton scores keys and selects
    the top-k in one launch. Its programs count themselves here as they finish, so that
    the last can select, and that one sets the count back to zero."""

    def is_prefill(self, tokens: int) -> bool:
        """Whether so many tokens of it are enough to share each request's keys."""
        return tokens > 4 * len(self.block_table)

    def of_tokens(self, tokens: slice) -> "Context":
        """The context of a part of the batch."""
        return self._replace(
            requests=self.requests[tokens], lengths=self.lengths[tokens]
        )
