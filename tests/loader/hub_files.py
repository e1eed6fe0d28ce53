# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the `hub` fixture serves."""

from tests.models import path_of, shards

SPLIT = [f"UD-Q4_K_XL/Model-UD-Q4_K_XL-{n:05}-of-00003.gguf" for n in (1, 2, 3)]
SINGLE = "Model-Q8_0.gguf"
FILES = {
    **{n: shard.read_bytes() for n, shard in zip(SPLIT, shards("glm5"), strict=True)},
    SINGLE: path_of("glm52").read_bytes(),
    "Model-Q2_K.gguf": b"never read",
    "mmproj-Q8_0.gguf": b"never read",
    "config.json": b"{}",
}
