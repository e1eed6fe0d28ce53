# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What all kernels share: declarations, dispatch, tuning, numerics, the C interface.

This package and the kernels beside it import only torch, triton and numpy, so they also
run from a bare checkout.
"""
