// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Finds which of the libraries that CMakeLists.txt builds can run on this processor.
#include "cpu/api.h"

int32_t best_vector_level() {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  if (!(HAS("avx2") && HAS("fma") && HAS("f16c"))) return 0;
  if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return 1;
  return HAS("avx512vnni") ? 3 : 2;
#else
  return 0;
#endif
}
