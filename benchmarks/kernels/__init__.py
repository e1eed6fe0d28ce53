# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Times and tunes each kernel at the shapes of one of GLM-5's eight ranks.

This needs only torch, triton and numpy, so it also runs from a bare checkout.
"""
