# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Benchmarks of `kernels`, `serving` and `quality`."""

import tools  # noqa: F401  # it loads the table of moved names
