// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The PTX instructions that CUDA C++ has no name for. The tests emulate this file on the host.
//
// In the layouts of fragments, a thread's lane is 4 * g + t.
#pragma once

#include <cuda_runtime.h>

#include "gguf/block.h"

namespace gpu {

// PDL: lets the stream's next kernel start, once every thread block has called this or exited.
GGUF_INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// PDL: waits until the preceding kernel has completed, then lets the next one start. At least one
// thread block of every kernel calls this, so that completion is transitive.
//
// Before the call, a thread writes no global memory. It may read weights, and through L2 whatever
// was complete when the preceding kernel passed its own wait: the results of all kernels before
// that one. A chain starts with a kernel that reads nothing before its wait.
GGUF_INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  launch_dependents();
}

// A warp asks for a range in L2, and does not wait. `from` and `bytes` are multiples of 16.
GGUF_INLINE void prefetch(const uint8_t* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 == 0 && bytes > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
                 "r"(bytes));
  }
#else
#pragma unroll 1
  for (int at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from + at)));
  }
#endif
}

// Adds 1 and returns the count before. It releases earlier writes, and acquires those of others.
GGUF_INLINE int count_arrival(int* counter) {
  int before;
  asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

// For a word in the host's memory. They pass on the writes that came before, as do the host's own
// release and acquire. With a barrier, that includes those of the whole thread block.
GGUF_INLINE void release_to_host(uint64_t* word, uint64_t value) {
  asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

GGUF_INLINE uint64_t acquire_from_host(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

GGUF_INLINE int64_t nanoseconds() {
  int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Adds to two floats in global memory, each atomically, and does not wait.
GGUF_INLINE void add_pair(float2* to, float2 more) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)),
               "f"(more.x), "f"(more.y));
#else
  asm volatile("red.global.add.f32 [%0], %1; red.global.add.f32 [%0 + 4], %2;" ::"l"(
                   __cvta_generic_to_global(to)),
               "f"(more.x), "f"(more.y));
#endif
}

// Rounds two floats to float16 or bfloat16.
template <bool IsFloat16>
GGUF_INLINE uint32_t pack_halves(float low, float high) {
  uint32_t both;
  if constexpr (IsFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  }
  return both;
}

// c [16, 8] += a [16, 32] times b [32, 8], in signed bytes.
//   a[i]  row g + 8 * (i % 2), columns 16 * (i / 2) + 4t to + 3
//   b     column g: rows 4t to + 3 in x, and 16 + 4t to + 3 in y
//   c[i]  row g + 8 * (i / 2), column 2t + i % 2
GGUF_INLINE void mma_int8(int (&c)[4], const uint32_t (&a)[4], uint2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}

// c [16, 8] += a [16, 8] times b [8, 8], in tf32: floats whose low 13 bits are ignored.
//   a[i]  row g + 8 * (i % 2), column t + 4 * (i / 2)
//   b     column g: row t in x, and t + 4 in y
GGUF_INLINE void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
}

#define MMA_HALVES(type)                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y))

// c [16, 8] += a [16, 16] times b [16, 8], in float16 or bfloat16. Words are laid out as above,
// with two values in each where that has four.
template <bool IsFloat16>
GGUF_INLINE void mma_16bit(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
  if constexpr (IsFloat16) {
    MMA_HALVES("f16");
  } else {
    MMA_HALVES("bf16");
  }
}

#undef MMA_HALVES

// The shared memory that the launch asked for. Only that may exceed 48 KB.
template <class Memory>
GGUF_INLINE Memory& dynamic_shared() {
  extern __shared__ __align__(128) uint4 start[];
  return *reinterpret_cast<Memory*>(start);
}

GGUF_INLINE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads four [8, 8] matrices of 16-bit values from shared memory. Lane 8i + r names row r of
// matrix i. a[i] gets row g, columns 2t and 2t + 1 of that matrix, or of its transpose.
template <bool Transposes>
GGUF_INLINE void load_matrices(uint32_t (&a)[4], const uint16_t* row) {
  if constexpr (Transposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// Starts to copy 16 bytes from global to shared memory, or without `reads` to write zeros.
GGUF_INLINE void start_copy(void* to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0)
               : "memory");
}

GGUF_INLINE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last `Pending` groups of this thread. Others see them after a barrier.
template <int Pending>
GGUF_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// An mbarrier in shared memory. Each phase tracks one `start_bulk_copy` or `track_copies`.
struct alignas(8) CopyBarrier {
  uint64_t state;
};

// One thread calls this. A warp or block barrier must separate it from the first copy.
GGUF_INLINE void init_barrier(CopyBarrier* barrier) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// The whole warp calls this. The barrier's phase completes with the lanes' earlier `start_copy`s.
GGUF_INLINE void track_copies(CopyBarrier* barrier) {
  // Each lane raises the pending count, and lowers it again when its copies are complete.
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
  }
}

// The whole warp calls this with equal arguments, to copy from global to shared memory. Addresses
// and `num_bytes` are multiples of 16. The source is read once, so L2 evicts it first. Before
// sm_90, which has no bulk copy, each lane copies its part.
GGUF_INLINE void start_bulk_copy(CopyBarrier* barrier, uint8_t* destination, const uint8_t* source,
                                 int num_bytes) {
#if __CUDA_ARCH__ >= 900
  uint32_t is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  if (!is_elected) return;
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(num_bytes)
      : "memory");
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(destination)),
      "l"(__cvta_generic_to_global(source)), "r"(num_bytes), "r"(shared_address(barrier)),
      "l"(policy)
      : "memory");
#else
#pragma unroll 1
  for (int offset = threadIdx.x % 32 * 16; offset < num_bytes; offset += 32 * 16) {
    start_copy(destination + offset, source + offset, true);
  }
  track_copies(barrier);
#endif
}

// Orders this thread's earlier reads of shared memory before a later bulk copy that overwrites it.
// A barrier must follow, unless this thread starts the copy.
GGUF_INLINE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Waits for the barrier's copy number n, counted from 0, where `parity` is n % 2. The calling
// thread may then read the destination.
GGUF_INLINE void wait_for_bulk_copy(CopyBarrier* barrier, uint32_t parity) {
  uint32_t is_complete;
  do {
    asm volatile(
#if __CUDA_ARCH__ >= 900
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
#else
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
#endif
        " selp.u32 %0, 1, 0, p; }"
        : "=r"(is_complete)
        : "r"(shared_address(barrier)), "r"(parity)
        : "memory");
  } while (!is_complete);
}

}  // namespace gpu
