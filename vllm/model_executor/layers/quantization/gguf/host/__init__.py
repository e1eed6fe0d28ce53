# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Routed experts in host memory. Start with `method`; docs/host-experts.md has more."""
