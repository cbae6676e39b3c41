// Moves a host's workers through numbered steps, and says who is at fault when one does not come.
//
// In a step every worker fills its outbox, announces the step, waits until all have announced
// it, and then reads the others' outboxes. Each worker has two outboxes and alternates. That is
// enough: whoever fills the outbox of step s + 2 has seen all announce s + 1, which they do only
// after reading s.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "round.h"

namespace crossdev {

constexpr int kMaxWorkers = 64;
constexpr uint64_t kOutboxBytes = 1 << 20;

// What a worker says about its round in the round's first step.
struct Opening {
  uint64_t fingerprint;
  bool optional;
};

class Lockstep {
 public:
  static uint64_t memory_bytes(int workers);

  // `memory` is memory_bytes() of zeros, shared by all. `names` are for messages, by rank.
  Lockstep(char* memory, int rank, std::vector<std::string> names, std::function<bool(int)> alive);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(names_.size()); }
  const std::vector<std::string>& names() const { return names_; }

  // What this worker will show in the coming step.
  char* outbox() const { return outbox_of(rank_, step_ + 1); }
  Opening& opening() const;
  // Takes the step. Throws Failure if a worker cannot or does not take it.
  void step();
  // What a worker showed in the step just taken.
  const char* inbox(int from) const { return outbox_of(from, step_); }
  const Opening& opening_of(int from) const;

  // Notes the round that this worker is in, for the messages about it.
  void enter(uint64_t number, const Round& round);

  // The rest may be called from any thread.
  void fail(const Failure& failure);  // The first failure stays.
  void leave();
  std::optional<Failure> failure() const;
  void set_timeout(double seconds) { timeout_ = seconds; }
  void set_interruptible(bool interruptible) { interruptible_ = interruptible; }
  double seconds_waited_for(int rank) const { return 1e-9 * static_cast<double>(waited_ns_[rank]); }

 private:
  struct Desk;
  using Clock = std::chrono::steady_clock;

  Desk& desk(int rank) const;
  char* outbox_of(int rank, uint32_t step) const;
  bool arrived(int rank) const;
  int first_missing() const;
  void wait();
  void sleep_until_all_arrive(Clock::time_point start);
  void charge(int rank, Clock::time_point& since);
  void throw_if_a_missing_worker_is_gone() const;
  std::string late_report(double seconds) const;
  std::string place_of(int rank) const;

  char* const memory_;
  const int rank_;
  const std::vector<std::string> names_;
  const std::function<bool(int)> alive_;
  uint32_t step_ = 0;  // Wraps around; workers are never more than one step apart.

  std::atomic<double> timeout_{600};
  std::atomic<bool> interruptible_{false};
  std::atomic<int64_t> waited_ns_[kMaxWorkers] = {};
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
};

}  // namespace crossdev
