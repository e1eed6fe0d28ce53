# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The former name of `vllm.kernels.common`.

A bare checkout has no `vllm/__init__.py` to load the table of moved names.
"""

import vllm.moved_names  # noqa: F401
