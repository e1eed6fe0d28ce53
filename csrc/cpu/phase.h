// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// How a team of threads divides tasks, with nothing but atomics. So the threads may be OpenMP's,
// or those that serve a GPU, and ThreadSanitizer can follow them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>

namespace cpu {

// Polls for some microseconds, and then also lets other threads have the core.
template <class Condition>
void spin_until(Condition holds) {
  for (int polls = 0; polls < 256; ++polls) {
    if (holds()) return;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  while (!holds()) std::this_thread::yield();
}

// Consecutive tasks, [first, end).
struct Run {
  int64_t first, end;
};

// Cuts tasks into numbered runs, in rounds of one run for each thread. Long runs read long ranges
// of memory. They shrink to single tasks, so that all threads end together:
//
//     | 0 0 0 0 | 1 1 1 1 | 2 2 2 2 | 3 | 4 | 5 | 6 | 7 | 8 |     18 tasks for three threads
class Runs {
 public:
  Runs(int64_t tasks, int threads) : tasks_(tasks), threads_(threads) {}

  // `number` never falls from one call to the next. Beyond the last run, the result is empty.
  Run at(int64_t number) {
    while (number >= first_number_ + threads_ && size() > 1) {
      first_task_ += threads_ * size();
      first_number_ += threads_;
    }
    const int64_t first = first_task_ + (number - first_number_) * size();
    return {std::min(first, tasks_), std::min(first + size(), tasks_)};
  }

 private:
  static constexpr int64_t kLongest = 16;
  int64_t size() const {
    return std::clamp<int64_t>(3 * (tasks_ - first_task_) / (4 * threads_), 1, kLongest);
  }

  int64_t tasks_, threads_;
  int64_t first_task_ = 0, first_number_ = 0;  // of the current round
};

// Tasks that do not depend on each other. It serves once.
class Phase {
 public:
  // Every thread of the team calls this, and `work` gets each run once. It returns when all runs
  // are done, and their results can be read. A thread that comes late holds up no other.
  template <class Work>
  void share(int64_t tasks, int threads, Work work) {
    Runs runs(tasks, threads);
    int64_t mine = 0;
    while (true) {
      const Run run = runs.at(taken_.fetch_add(1, std::memory_order_relaxed));
      if (run.first == run.end) break;
      work(run);
      mine += run.end - run.first;
    }
    if (mine) done_.fetch_add(mine, std::memory_order_release);
    spin_until([&] { return done_.load(std::memory_order_acquire) == tasks; });
  }

 private:
  alignas(64) std::atomic<int64_t> taken_{0};  // runs
  alignas(64) std::atomic<int64_t> done_{0};   // tasks
};

}  // namespace cpu
