# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Grids: the fixed tables of values that the blocks of I-quants and FP4 index.

They come from the `gguf` package. Kernels work with unsigned quants, so a table with
negative values is raised to start at zero, and the format's offset undoes that:

    IQ4_NL, IQ4_XS          16 entries of one value, raised by 127
    MXFP4, NVFP4            16 entries of one value, raised by 12
    IQ2_*, IQ3_*            entries of eight and of four magnitudes, unchanged
    IQ1_*                   entries of eight values v, stored as 8 * (v + 1)
"""

import functools

import numpy as np
import torch

from vllm.utils.gguf_formats import Format


@functools.cache
def grid_of(format: Format, device: torch.device) -> torch.Tensor | None:
    """The format's grid as int32 [values / 4], with a value in each byte, or None."""
    if not format.has_grid:
        return None
    from gguf import quants  # the other formats run without this package

    described = getattr(quants, "IQ4_NL" if format.name == "IQ4_XS" else format.name)
    if hasattr(described, "kvalues"):
        values = np.array(described.kvalues) - min(described.kvalues)
    else:
        described.init_grid()
        values = described.grid.reshape(-1)
        if format.name.startswith("IQ1"):
            # A block moves its values by 1/8, which in eighths is a whole number.
            values = 8 * (values + 1)
    return torch.from_numpy(values.astype(np.uint8).view(np.int32)).to(device)
