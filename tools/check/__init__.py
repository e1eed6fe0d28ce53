# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Checks a build: parity, compiling, fuzzing, faked cards and the kit for real ones."""
