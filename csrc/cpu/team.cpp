// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The threads that compute routed experts for a GPU. mailbox.h explains the hand-over.
//
// A kernel cannot wake a thread, so the team's leader polls for requests, and its helpers poll for
// the leader. After a while without any, the helpers sleep, and the leader polls seldom.
#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <memory>
#include <mutex>
#include <system_error>

#include "cpu/experts.h"

using namespace std::chrono_literals;

namespace {

constexpr std::chrono::microseconds kAlertFor = 100ms, kNap = 500us;

// Whether the condition came to hold while the thread stayed alert.
template <class Condition>
bool holds_soon(Condition holds) {
  const auto end = std::chrono::steady_clock::now() + kAlertFor;
  cpu::spin_until([&] { return holds() || std::chrono::steady_clock::now() > end; });
  return holds();
}

}  // namespace

struct Team {
  Team(const Mailbox& mailbox, int64_t number, int size)
      : mailbox_(mailbox), number_(number), size_(size) {}

  // If this throws, the destructor still ends the threads that did start.
  void start() {
    for (int i = 1; i < size_; ++i) helpers_.push_back(start_thread(&Team::help));
    leader_ = start_thread(&Team::lead);
  }

  ~Team() {
    is_ending_ = true;
    if (leader_.joinable()) leader_.join();
    call_helpers(nullptr);
    for (std::thread& helper : helpers_) helper.join();
  }

 private:
  std::thread start_thread(void (Team::*job)()) {
    std::thread thread(job, this);
    pthread_setname_np(thread.native_handle(), "host experts");
    return thread;
  }

  void call_helpers(cpu::Experts* experts) {
    experts_ = experts;
    busy_ = size_ - 1;
    {
      const std::lock_guard lock(mutex_);
      ++calls_;
    }
    called_.notify_all();
  }

  void help() {
    for (uint64_t seen = 0;; ++seen) {
      if (const auto is_called = [&] { return calls_ != seen; }; !holds_soon(is_called)) {
        std::unique_lock lock(mutex_);
        called_.wait(lock, is_called);
      }
      if (experts_ == nullptr) return;
      experts_->work(size_);
      --busy_;
    }
  }

  void lead() {
    uint64_t state;
    const auto is_asked = [&] {
      state = __atomic_load_n(&request().state, __ATOMIC_ACQUIRE);
      return state > kFailed || is_ending_;
    };
    while (true) {
      if (!holds_soon(is_asked)) {
        while (!is_asked()) std::this_thread::sleep_for(kNap);
      }
      if (is_ending_) return;
      try {
        answer(reinterpret_cast<const Packed*>(state));
      } catch (const std::bad_alloc&) {
        fail("the host is out of memory");
      }
    }
  }

  void answer(const Packed* weights) {
    Array x = mailbox_.x, sums = x;
    sums.data = mailbox_.sums + number_ * x.outer * x.width, sums.dtype = kFloat32;
    x.outer = sums.outer = request().tokens;
    cpu::Experts experts(x, weights, mailbox_.ids, mailbox_.scales, mailbox_.top_k, sums);
    if (!experts.known()) return fail("a weight's format is unknown");
    call_helpers(&experts);
    experts.work(size_);
    __atomic_store_n(&request().state, kAnswered, __ATOMIC_RELEASE);
    cpu::spin_until([&] { return busy_ == 0; });
  }

  void fail(const char* cause) {
    std::fprintf(stderr, "The experts in host memory failed: %s.\n", cause);
    __atomic_store_n(&request().state, kFailed, __ATOMIC_RELEASE);
  }

  Request& request() const { return mailbox_.requests[number_]; }

  const Mailbox mailbox_;
  const int64_t number_;
  const int size_;
  std::thread leader_;
  std::vector<std::thread> helpers_;
  std::atomic<bool> is_ending_{false};
  std::mutex mutex_;
  std::condition_variable called_;
  alignas(64) std::atomic<uint64_t> calls_{0};
  cpu::Experts* experts_ = nullptr;  // what the last call is for. Null ends the helpers
  alignas(64) std::atomic<int> busy_{0};
};

Status start_team(const Mailbox* mailbox, int64_t number, int64_t num_threads, Team** team) try {
  auto started = std::make_unique<Team>(*mailbox, number, num_threads);
  started->start();
  *team = started.release();
  return kOk;
} catch (const std::system_error&) {
  return kNoThreads;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

Status end_team(Team* team) {
  delete team;
  return kOk;
}
