# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project

# Builds the C++ and CUDA kernels in extensions/gguf as the target `gguf_kernels`.
#
# They link neither torch nor Python, and need their own optimization flags. So they are
# a project apart, which inherits only the compilers.
include(ExternalProject)

set(GGUF_KERNELS_PREFIX "${CMAKE_BINARY_DIR}/gguf_kernels")
set(GGUF_KERNELS_ARGS
  "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
  "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
  "-DCMAKE_INSTALL_PREFIX=${GGUF_KERNELS_PREFIX}")
if(CMAKE_CUDA_COMPILER)
  list(APPEND GGUF_KERNELS_ARGS "-DGGUF_NVCC=${CMAKE_CUDA_COMPILER}")
endif()

ExternalProject_Add(gguf_kernels
  SOURCE_DIR "${CMAKE_CURRENT_LIST_DIR}/../extensions/gguf"
  CMAKE_ARGS ${GGUF_KERNELS_ARGS}
  BUILD_ALWAYS TRUE
  USES_TERMINAL_BUILD TRUE)
install(DIRECTORY "${GGUF_KERNELS_PREFIX}/vllm"
  DESTINATION . USE_SOURCE_PERMISSIONS COMPONENT gguf_kernels)
