# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A kit that runs the GPU path on any machine with torch. See docs/gpu.md."""
