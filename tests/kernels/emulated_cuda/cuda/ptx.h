// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Takes the place of csrc/cuda/ptx.h. Each instruction follows the formulas of the PTX manual, in
// its terms: groupID is lane / 4, and threadID_in_group is lane % 4.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <chrono>

#include "gguf/block.h"

namespace emulated {

// "Matrix Fragments for mma.m16n8k32", for .s8. Elements a0 to a15 and b0 to b7 fill registers
// from the lowest byte up.
EMULATOR void mma_m16n8k32(Thread* warp) {
  int16_t a[16][32], b[8][32];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
    const int8_t* elements = reinterpret_cast<const int8_t*>(warp[lane].in);
    for (int i = 0; i < 16; ++i) {
      const int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
      a[row][in_group * 4 + (i & 3) + (i >= 8 ? 16 : 0)] = elements[i];
    }
    for (int i = 0; i < 8; ++i)
      b[group][in_group * 4 + (i & 3) + (i >= 4 ? 16 : 0)] = elements[16 + i];
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = (lane >> 2) + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + (i & 1);
      int sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[row][k] * b[column][k];
      warp[lane].out[i] += sum;
    }
  }
}

// "Matrix Fragments for mma.m16n8k16 with floating point type".
template <bool IsFloat16>
EMULATOR void mma_m16n8k16(Thread* warp) {
  float a[16][16], b[16][8], d[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
    float elements[12];
    for (int i = 0; i < 12; ++i) {
      const uint16_t half = warp[lane].in[i / 2] >> i % 2 * 16;
      elements[i] =
          IsFloat16 ? __half2float(half) : __builtin_bit_cast(float, uint32_t{half} << 16);
    }
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = elements[i];
    }
    for (int i = 0; i < 4; ++i)
      b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = elements[8 + i];
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) d[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const float sum = d[(lane >> 2) + (i >= 2 ? 8 : 0)][lane % 4 * 2 + (i & 1)];
      uint32_t& c = warp[lane].out[i];
      c = __builtin_bit_cast(uint32_t, __builtin_bit_cast(float, c) + sum);
    }
  }
}

// "Matrix Fragments for mma.m16n8k8", for .tf32, which has 10 bits of mantissa.
EMULATOR void mma_m16n8k8(Thread* warp) {
  float a[16][8], b[8][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
    float elements[6];
    for (int i = 0; i < 6; ++i)
      elements[i] = __builtin_bit_cast(float, warp[lane].in[i] >> 13 << 13);
    for (int i = 0; i < 4; ++i) a[group + (i & 1) * 8][in_group + (i >= 2 ? 4 : 0)] = elements[i];
    for (int i = 0; i < 2; ++i) b[group][in_group + 4 * i] = elements[4 + i];
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = (lane >> 2) + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + (i & 1);
      float sum = __builtin_bit_cast(float, warp[lane].out[i]);
      for (int k = 0; k < 8; ++k) sum += a[row][k] * b[column][k];
      warp[lane].out[i] = __builtin_bit_cast(uint32_t, sum);
    }
  }
}

// ldmatrix.x4: threads 8m to 8m + 7 give the rows of matrix m, and four threads get each row.
template <bool Transposes>
EMULATOR void ldmatrix(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int m = 0; m < 4; ++m) {
      warp[lane].out[m] = 0;
      for (int i = 0; i < 2; ++i) {
        const int row = lane / 4, column = lane % 4 * 2 + i;
        const int from = Transposes ? column : row, at = Transposes ? row : column;
        warp[lane].out[m] |= (warp[8 * m + from].in[at / 2] >> at % 2 * 16 & 0xffff) << 16 * i;
      }
    }
  }
}

template <class T>
EMULATOR void mma(Instruction instruction, T* c, const uint32_t* a, uint2 b) {
  Thread& thread = threads[threadIdx.x];
  for (int i = 0; i < 4; ++i)
    thread.in[i] = a[i], thread.out[i] = __builtin_bit_cast(uint32_t, c[i]);
  thread.in[4] = b.x, thread.in[5] = b.y;
  wait(kAtInstruction, instruction);
  for (int i = 0; i < 4; ++i) c[i] = __builtin_bit_cast(T, thread.out[i]);
}

inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % 16 == 0;
}

inline Barrier& get_barrier(const void* address) {
  require(barriers.count(address), "a barrier is not initialized");
  return barriers[address];
}

}  // namespace emulated

namespace gpu {

inline void launch_dependents() {}

inline void wait_for_earlier_kernels() { emulated::has_grid_waited = true; }

// Reads both ends, so that the sanitizer checks the range.
inline void prefetch(const uint8_t* from, int bytes) {
  if (threadIdx.x % 32 || bytes <= 0) return;
  emulated::require(emulated::is_aligned(from) && bytes % 16 == 0, "a prefetch is misaligned");
  const volatile uint8_t* range = from;
  (void)range[0], (void)range[bytes - 1];
}

inline int count_arrival(int* counter) { return (*counter)++; }

inline void release_to_host(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

inline uint64_t acquire_from_host(const uint64_t* word) {
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

inline int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void add_pair(float2* to, float2 more) { to->x += more.x, to->y += more.y; }

template <bool IsFloat16>
uint32_t pack_halves(float low, float high) {
  const auto round = IsFloat16 ? __float2half_rn : __float2bfloat16_rn;
  return round(low) | uint32_t{round(high)} << 16;
}

template <class Memory>
Memory& dynamic_shared() {
  return *reinterpret_cast<Memory*>(emulated::dynamic_shared.data());
}

inline void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint2 b) {
  emulated::mma(emulated::mma_m16n8k32, c, a, b);
}

inline void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
  emulated::mma(emulated::mma_m16n8k8, c, a, b);
}

template <bool IsFloat16>
void mma_16bit(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
  emulated::mma(emulated::mma_m16n8k16<IsFloat16>, c, a, b);
}

template <bool Transposes>
void load_matrices(uint32_t (&a)[4], const uint16_t* row) {
  emulated::require(emulated::is_aligned(row), "a matrix's row is misaligned");
  std::memcpy(emulated::self().in, row, 16);
  emulated::wait(emulated::kAtInstruction, emulated::ldmatrix<Transposes>);
  std::memcpy(a, emulated::self().out, 16);
}

// A copy spoils its target at once, and fills it as late as the manual allows.
inline void start_copy(void* to, const void* from, bool reads) {
  emulated::require(emulated::is_aligned(to) && emulated::is_aligned(from), "a copy is misaligned");
  std::memset(to, 0xff, 16);
  emulated::self().copies.push_back({to, reads ? from : nullptr, emulated::self().closed_groups});
}

inline void close_copy_group() { ++emulated::self().closed_groups; }

template <int Pending>
void wait_for_copies() {
  emulated::Thread& self = emulated::self();
  auto copy = self.copies.begin();
  for (; copy != self.copies.end() && copy->group < self.closed_groups - Pending; ++copy) {
    copy->from ? std::memcpy(copy->to, copy->from, 16) : std::memset(copy->to, 0, 16);
  }
  self.copies.erase(self.copies.begin(), copy);
}

struct alignas(8) CopyBarrier {
  uint64_t state;
};

inline void init_barrier(CopyBarrier* barrier) { emulated::barriers[barrier] = {}; }

inline void track_copies(CopyBarrier* barrier) {
  using namespace emulated;
  Barrier& state = get_barrier(barrier);
  if (state.num_calls++ % 32 == 0) require(state.ranges.empty(), "a barrier tracks two phases");
  for (const Copy& copy : self().copies) state.ranges.push_back({copy.to, copy.from, 16});
  self().copies.clear();
  __syncwarp();
}

// The first lane to arrive corrupts the destination, so lanes that still read it get NaN. The data
// arrives as late as possible: when a thread waits for it.
inline void start_bulk_copy(CopyBarrier* barrier, uint8_t* destination, const uint8_t* source,
                            int num_bytes) {
  using namespace emulated;
  Barrier& state = get_barrier(barrier);
  if (state.num_calls++ % 32) return;
  require(is_aligned(destination) && is_aligned(source) && num_bytes > 0 && num_bytes % 16 == 0,
          "a bulk copy is empty or misaligned");
  require(state.ranges.empty(), "a barrier tracks two phases");
  state.ranges.push_back({destination, source, num_bytes});
  std::memset(destination, 0xff, num_bytes);
}

inline void fence_async_proxy() {}

// As on a GPU, waiting for the parity of the previous phase returns at once.
inline void wait_for_bulk_copy(CopyBarrier* barrier, uint32_t parity) {
  using namespace emulated;
  Barrier& state = get_barrier(barrier);
  if (parity != state.phase % 2) return;
  require(!state.ranges.empty(), "a thread waits for a bulk copy that has not started");
  for (const auto& range : state.ranges)
    std::memcpy(range.destination, range.source, range.num_bytes);
  state.ranges.clear(), ++state.phase;
}

}  // namespace gpu
