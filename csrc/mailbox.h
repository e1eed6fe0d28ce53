// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The pinned host memory through which a GPU hands a layer's routed experts over to the host's
// threads. vllm/kernels/gguf/hand_over.py mirrors these structs.
//
//     the GPU: cuda/hand_over.h                   a team of threads: cpu/team.cpp
//     `ask` writes x, ids and scales,
//     and then each team's request       ---->    sees its request, and computes
//     other kernels run                           writes its sums,
//     `collect` waits for all teams,     <----    and then kAnswered
//     and adds their sums up
//
// So the memory belongs to one side at a time, and a request's state passes it on. Nothing counts
// the calls, and a graph can be replayed as it is.
#pragma once

#include "arrays.h"

constexpr int kMaxTeams = 16;
// Any other state is the address of the team's gate, up and down: three Packed.
constexpr uint64_t kAnswered = 0, kFailed = 1;

struct alignas(64) Request {
  uint64_t state;
  int64_t tokens;
};

struct Mailbox {
  Array x;            // [the most tokens, hidden_size], contiguous
  int32_t* ids;       // [the most tokens, top_k]
  float* scales;      // [the most tokens, top_k]
  float* sums;        // [teams, the most tokens, hidden_size]
  Request* requests;  // [teams]
  int64_t top_k;
};
