// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// Both sides of the hand-over, for ThreadSanitizer. test_hand_over.py builds and runs this.
//
// Each thread of a kernel's grid is a real thread here, so the sanitizer also follows the barrier
// by which one of them publishes what all have written.
#include <pthread.h>

#include <cstdio>
#include <queue>
#include <string>
#include <thread>

#include "cuda/numbers.h"
#include "cuda/ptx.h"

thread_local dim3 own_thread, own_block;
pthread_barrier_t barriers[2];  // of each thread block
bool is_unordered = false;      // a planted fault

#define threadIdx own_thread
#define blockIdx own_block
#define __syncthreads() pthread_barrier_wait(&barriers[own_block.x])
#define wait_for_earlier_kernels()
#define acquire_from_host(word) \
  (is_unordered ? __atomic_load_n(word, __ATOMIC_RELAXED) : acquire_from_host(word))
#include "cuda/hand_over.h"

// All formats would take minutes to compile.
#include "gguf/formats.h"
#define AllFormats FormatList<gguf::Q8_0>
#include "cpu/experts.cpp"
#include "cpu/team.cpp"
#include "cpu/tile.cpp"

namespace {

constexpr int kHidden = 160, kWidth = 64, kExperts = 12, kTopK = 8, kMostTokens = 70, kTeams = 2;
std::minstd_rand dice;

void run(void (*kernel)(gpu::HandOver), const gpu::HandOver& problem, int blocks) {
  constexpr int kThreads = 3;
  gridDim = dim3(blocks), blockDim = dim3(kThreads);
  for (auto& barrier : barriers) pthread_barrier_init(&barrier, nullptr, kThreads);
  std::vector<std::thread> grid;
  for (int n = 0; n < blocks * kThreads; ++n) {
    grid.emplace_back([=] {
      own_block.x = n / kThreads, own_thread.x = n % kThreads;
      kernel(problem);
    });
  }
  for (std::thread& thread : grid) thread.join();
  for (auto& barrier : barriers) pthread_barrier_destroy(&barrier);
}

struct Share {
  Share() {
    for (int i = 0; i < 3; ++i) {
      const int rows = i < 2 ? kWidth : kHidden, columns = i < 2 ? kHidden : kWidth;
      const int panel_bytes = columns / 32 * 34 * kPanelRows;
      bytes[i].resize(kExperts * rows / kPanelRows * panel_bytes);
      for (uint8_t& byte : bytes[i]) byte = dice() % 32;  // small, finite scales
      weights[i] = {bytes[i].data(), gguf::Q8_0::kId, kExperts, rows, columns, panel_bytes, {}, {}};
    }
  }
  std::vector<uint8_t> bytes[3];
  Packed weights[3];
};

Array rows_of(std::vector<float>& values) {
  return {values.data(), kFloat32, int64_t(values.size() / kHidden), 1, kHidden, kHidden, 0};
}

// Two layers take turns. In the second, one team has no share.
int hand_over(int threads, bool fails) {
  std::vector<float> x(kMostTokens * kHidden), scales(kMostTokens * kTopK), sums(kTeams * x.size());
  std::vector<int32_t> ids(scales.size());
  Request requests[kTeams] = {};
  const Mailbox mailbox{rows_of(x), ids.data(), scales.data(), sums.data(), requests, kTopK};
  Team* teams[kTeams];
  for (int n = 0; n < kTeams; ++n) {
    if (start_team(&mailbox, n, threads, &teams[n])) return 2;
  }
  Share shares[3];
  if (fails) shares[0].weights[0].format = -1;
  for (int call = 0; call < 12; ++call) {
    if (call == 6) std::this_thread::sleep_for(3 * kAlertFor);  // the helpers fall asleep
    const int tokens = call % 4 == 3 ? kMostTokens : call % 4 + 1;
    std::vector<float> in(tokens * kHidden), weights(tokens * kTopK, 0.5f);
    std::vector<int32_t> chosen(weights.size());
    for (float& value : in) value = dice() % 100 / 50.0f - 1;
    for (int32_t& id : chosen) id = dice() % kExperts;
    std::vector<float> out(in.size()), expected(in.size()), part(in.size());
    gpu::HandOver problem{
        mailbox, {}, rows_of(in), chosen.data(), weights.data(), rows_of(out), 60'000'000'000,
        kTeams,  0};
    for (int n = 0; n < kTeams - call % 2; ++n) {
      const Packed* share = shares[call % 2 * 2 + n].weights;
      problem.weights[n] = reinterpret_cast<uint64_t>(share);
      if (fails) continue;
      cpu::Experts(rows_of(in), share, chosen.data(), weights.data(), kTopK, rows_of(part)).work(1);
      for (size_t i = 0; i < part.size(); ++i) expected[i] += part[i];
    }
    run(gpu::ask, problem, 1);
    run(gpu::collect, problem, 2);
    if (out != expected || expected[0] == 0) return 3;
  }
  for (Team* team : teams) end_team(team);
  return 0;
}

// The share of their time that equally fast threads spend on tasks of these costs.
template <class Cost>
double busy_share(int64_t tasks, int threads, Cost cost_of) {
  std::priority_queue<int64_t, std::vector<int64_t>, std::greater<>> free_at;
  for (int n = 0; n < threads; ++n) free_at.push(0);
  cpu::Runs runs(tasks, threads);
  int64_t next = 0, total = 0, last = 0;
  for (int64_t number = 0; next < tasks; ++number) {
    const cpu::Run run = runs.at(number);
    if (run.first != next || run.end == next) return 0;
    int64_t time = free_at.top();
    free_at.pop();
    for (; next < run.end; ++next) time += cost_of(next), total += cost_of(next);
    free_at.push(time), last = std::max(last, time);
  }
  return double(total) / (threads * last);
}

// For one token's 8 experts, with so many panels in gate and in down.
void print_division(int threads, int inward, int outward) {
  const int32_t ids[] = {7, 200, 31, 4, 90, 91, 255, 0};
  const auto waves = cpu::plan_waves(ids, 1, 8, 256);
  const auto& bundles = waves[0].bundles;
  const auto of_bundle = [&](int64_t task) { return bundles[task / inward].count; };
  std::printf("%f %f\n", busy_share(bundles.size() * inward, threads, of_bundle),
              busy_share(outward, threads, [](int64_t) { return 1; }));
}

}  // namespace

int main(int, char** words) {
  const std::string mode = words[1];
  const int threads = std::atoi(words[2]);
  is_unordered = mode == "unordered";
  if (mode != "division") return hand_over(threads, mode == "failing");
  print_division(threads, std::atoi(words[3]), std::atoi(words[4]));
}
