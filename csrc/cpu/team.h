// Long work on several threads, which the calling thread can watch and interrupt.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>

namespace subgd {

class Team {
 public:
  // `report` gets the units of work done since its last call. It runs now and then, only on the
  // thread that built the team, and stops everything by throwing.
  Team(int threads, std::function<void(int64_t)> report);

  // Calls `work` on each thread, which draws items from `next` until it returns -1. Subnormal
  // numbers are flushed to zero there. The first exception is thrown again on the caller's thread.
  void run(int64_t items, const std::function<void()>& work);
  int64_t next();

  int threads() const { return threads_; }
  void advance(int64_t units) { units_.fetch_add(units, std::memory_order_relaxed); }
  // To be called often. Throws when the work is to stop.
  void check();

 private:
  using Clock = std::chrono::steady_clock;

  void wait_for_others();

  const int threads_;
  const std::function<void(int64_t)> report_;
  const std::thread::id caller_ = std::this_thread::get_id();
  int64_t items_ = 0;
  std::atomic<bool> stopping_{false};
  // Each on a cache line of its own, away from what every check reads.
  alignas(64) Clock::time_point last_report_ = Clock::now();
  alignas(64) std::atomic<int64_t> units_{0};
  alignas(64) std::atomic<int64_t> drawn_{0};
  std::atomic<int> working_{0};
};

}  // namespace subgd
