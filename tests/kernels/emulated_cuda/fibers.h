// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Runs a grid on the host. Each thread of a block is a fiber.
//
// Thread blocks run one after another, so one that waited for another would never end. They run
// in a shuffled order, as do a block's warps and a warp's lanes. Each runs as far ahead as
// barriers allow, so a missing barrier reads stale values. A barrier, or an instruction of a whole
// warp, that some threads never reach ends the process.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <vector>

struct dim3 {
  uint32_t x;
  explicit dim3(int64_t size = 0) : x(size) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// For the emulator's own code, which would otherwise take most of the time.
#define EMULATOR \
  [[gnu::no_sanitize_address, gnu::no_sanitize_undefined, gnu::optimize("O3")]] inline

// Saves the callee's registers on this stack, and continues on another. x86-64 only.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
.pushsection .text
.hidden switch_stack
.globl switch_stack
switch_stack:
  .irp name, rbx, rbp, r12, r13, r14, r15
    push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
    pop %\name
  .endr
  ret
.popsection
)");

namespace emulated {

enum State { kAtInstruction, kAtBarrier, kDone };
// An odd length keeps the stacks' tops out of each other's cache sets.
constexpr int kMaxThreads = 1024, kStackWords = (1 << 13) + 40;

struct Thread;
// What an instruction of a whole warp does to the registers of its 32 threads.
using Instruction = void (*)(Thread* warp);

struct Copy {
  void* to;
  const void* from;  // null for zeros
  int group;
};

// An mbarrier, and the copies that its current phase tracks.
struct Barrier {
  struct Range {
    void* destination;
    const void* source;
    int num_bytes;
  };
  std::vector<Range> ranges;
  uint32_t phase, num_calls;
};

struct Thread {
  void* stack;
  State state;
  Instruction instruction;
  uint32_t in[6], out[4];
  int closed_groups;
  std::vector<Copy> copies;
};
inline Thread threads[kMaxThreads];
alignas(16) inline void* stacks[kMaxThreads][kStackWords];
inline void* scheduler;
inline std::function<void()> body;
inline std::minstd_rand dice;
inline std::vector<uint8_t> dynamic_shared;
inline std::map<const void*, Barrier> barriers;
inline bool has_grid_waited;  // for earlier kernels

EMULATOR Thread& self() { return threads[threadIdx.x]; }

EMULATOR void wait(State state, Instruction instruction = nullptr) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state, thread.instruction = instruction;
  switch_stack(&thread.stack, scheduler);
}

inline void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "emulated CUDA: %s\n", fault);
  std::abort();
}

inline void start() {
  body();
  require(self().copies.empty(), "a thread ended with copies under way");
  wait(kDone);
}

inline std::vector<uint32_t> shuffled(uint32_t count) {
  std::vector<uint32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), dice);
  return order;
}

EMULATOR void run_warp(int first, int flips) {
  Thread* warp = threads + first;
  while (true) {
    for (int i = 0; i < 32; ++i) {
      threadIdx.x = first + (i ^ flips);
      switch_stack(&scheduler, threads[threadIdx.x].stack);
    }
    for (int lane = 1; lane < 32; ++lane) {
      if (warp[lane].state != warp->state || warp[lane].instruction != warp->instruction) {
        require(false, "a warp diverged at a barrier or an instruction for all of it");
      }
    }
    if (warp->state != kAtInstruction) return;
    warp->instruction(warp);
  }
}

inline void run_block() {
  std::fill(dynamic_shared.begin(), dynamic_shared.end(), 0xff);
  for (uint32_t i = 0; i < blockDim.x; ++i) {
    void** top = stacks[i] + kStackWords - 2;
    *top = reinterpret_cast<void*>(start);
    threads[i].stack = top - 6;
  }
  do {
    for (uint32_t warp : shuffled(blockDim.x / 32)) run_warp(32 * warp, dice() % 32);
    for (uint32_t i = 0; i < blockDim.x; i += 32) {
      require(threads[i].state == threads->state, "some warps missed a barrier");
    }
  } while (threads->state != kDone);
  for (const auto& [address, barrier] : barriers) {
    require(barrier.ranges.empty(), "a thread block exited during a bulk copy");
  }
  barriers.clear();
}

inline void run_grid(dim3 grid, dim3 block, std::function<void()> kernel) {
  gridDim = grid, blockDim = block, body = kernel, has_grid_waited = false;
  for (uint32_t index : shuffled(grid.x)) blockIdx.x = index, run_block();
  require(has_grid_waited, "no thread block waited for earlier kernels");
}

template <class To, class From>
[[gnu::always_inline]] inline To bits(From from) {
  return __builtin_bit_cast(To, from);
}

// Takes part in an instruction of the whole warp, which has one result for each thread.
EMULATOR uint32_t together(Instruction instruction, uint32_t mask, uint32_t a, uint32_t b = 0) {
  if (mask != ~0u) require(false, "only whole warps work together");
  Thread& thread = threads[threadIdx.x];
  thread.in[0] = a, thread.in[1] = b;
  wait(kAtInstruction, instruction);
  return thread.out[0];
}

}  // namespace emulated
