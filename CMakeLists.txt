# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project

cmake_minimum_required(VERSION 3.25)
project(vllm_gguf_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(OpenMP REQUIRED)

file(GLOB CPU_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cpp)

# GCC's last scheduling pass gathers a block's prefetches into one burst, which stalls
# the loop: K-quants then read memory at 60% of the rate. The other three passes move
# additions to the end of a chunk, so that its products spill.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(csrc/cpu/tile.cpp PROPERTIES
    COMPILE_OPTIONS "-fno-schedule-insns2;-fno-tree-reassoc;-fno-tree-sink;-fno-tree-ter")
endif()

# One library per vector level. In a single library, the linker could pick the
# AVX-512 copy of an inline function for every level.
function(add_cpu_level level)
  add_library(_cpu_${level} MODULE ${CPU_SOURCES})
  set_target_properties(_cpu_${level} PROPERTIES PREFIX "")
  target_include_directories(_cpu_${level} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/csrc)
  target_compile_options(_cpu_${level} PRIVATE
    -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_cpu_${level} PRIVATE OpenMP::OpenMP_CXX)
  install(TARGETS _cpu_${level} DESTINATION vllm/kernels/common)
endfunction()

add_cpu_level(scalar)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_cpu_level(avx2 ${AVX2} -DVECTOR_BITS=256)
  add_cpu_level(avx512 ${AVX512} -DVECTOR_BITS=512)
  add_cpu_level(avx512_vnni ${AVX512} -mavx512vnni -DVECTOR_BITS=512 -DVECTOR_VNNI)
endif()

# A command of its own, not CMake's CUDA language: that allows one compiler in a project,
# and upstream's may be another.
set(GGUF_NVCC "" CACHE FILEPATH "nvcc 12.8, for the CUDA kernels")
if(GGUF_NVCC)
  set(NVCC ${GGUF_NVCC} -ccbin ${CMAKE_CXX_COMPILER})
  # PDL needs compute_90. The driver compiles that PTX for later GPUs that are not listed,
  # such as sm_100.
  set(ARCHITECTURES
    -gencode arch=compute_80,code=sm_80
    -gencode arch=compute_90,code=[sm_120,sm_90,compute_90])
  file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu)
  set(CUDA_OBJECTS)
  foreach(source ${CUDA_SOURCES})
    cmake_path(GET source FILENAME name)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
    add_custom_command(OUTPUT ${object}
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${NVCC} -std=c++17 -O3 ${ARCHITECTURES}
        -Xcompiler -fPIC,-fvisibility=hidden -I ${CMAKE_CURRENT_SOURCE_DIR}/csrc
        -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      VERBATIM)
    list(APPEND CUDA_OBJECTS ${object})
  endforeach()
  # The runtime is static and hidden, since torch loads another version of it.
  set(LIBRARY ${CMAKE_CURRENT_BINARY_DIR}/_cuda.so)
  add_custom_command(OUTPUT ${LIBRARY}
    COMMAND ${NVCC} -shared -cudart static --no-device-link -Wno-deprecated-gpu-targets
      -Xlinker --exclude-libs,ALL ${CUDA_OBJECTS} -o ${LIBRARY}
    DEPENDS ${CUDA_OBJECTS}
    VERBATIM)
  add_custom_target(_cuda ALL DEPENDS ${LIBRARY})
  install(PROGRAMS ${LIBRARY} DESTINATION vllm/kernels/gguf)
else()
  message(WARNING "GGUF_NVCC is not set, so Triton's kernels will serve on a GPU.")
endif()
