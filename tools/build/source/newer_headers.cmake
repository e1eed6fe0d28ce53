# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project

# This file uses instructions that nvcc 12.8 compiles, but whose C++ wrappers came with
# the headers of 12.9.
set_property(SOURCE csrc/attention/dsa/topk/cooperative_topk.cu
  APPEND PROPERTY INCLUDE_DIRECTORIES "${NEWER_CCCL}")
