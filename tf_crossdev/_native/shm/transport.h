// The shm engine's Transport: outboxes in shared memory, and who is at fault when a step is not taken.
//
// Each worker has two outboxes and alternates. That is enough: whoever fills the outbox of step
// s + 2 has seen all announce s + 1, which they do only after reading s.
//
// Two workers instead trade one pair of outboxes: each fills the one that it has just read. That
// memory is already in its cache, which halves the traffic between the cores.
#pragma once

#include <chrono>

#include "../core/transport.h"

namespace crossdev {

class ShmTransport : public Transport {
 public:
  static uint64_t memory_bytes(int workers);

  // `memory` is memory_bytes() of zeros, shared by all. It must last as long as `alive` does.
  // `job_ranks` are the workers' ranks in the whole job; by default they are those in this group.
  ShmTransport(char* memory, int rank, std::vector<std::string> names, std::function<bool(int)> alive,
               std::vector<int> job_ranks = {});

  char* outbox() override { return outbox_of(rank(), step_ + 1); }
  void step(const Route& route, const Header* header) override;
  const char* inbox(int from) const override { return outbox_of(from, step_); }
  Header header_of(int from) const override;
  void enter(uint64_t number, const Collective& collective) override;
  void set_waiting(double timeout, bool interruptible) override;
  bool is_awaited() const override;
  void leave_note(std::string_view text) override;

  bool has_own_core = false;  // Set before the first step.

 private:
  struct Status;
  using Clock = std::chrono::steady_clock;

  void stopped(const Failure& failure, bool left) override;
  Status& status(int worker) const;
  char* outbox_of(int worker, uint32_t step) const;
  bool arrived(int worker) const;
  int first_missing() const;
  void wait();
  void sleep_until_all_arrive(Clock::time_point start);
  void record_wait(int worker, Clock::time_point& since);
  void throw_if_a_missing_worker_is_gone() const;
  Failure passed_on_from(int worker) const;
  Failure lateness(double seconds, bool with_notes) const;
  int job_rank(int worker) const { return job_ranks_.empty() ? worker : job_ranks_[worker]; }
  std::string place_of(int worker) const;

  char* const memory_;
  const std::function<bool(int)> alive_;
  const std::vector<int> job_ranks_;
  uint32_t step_ = 0;  // Wraps around; workers are never more than one step apart.
  std::atomic<double> timeout_{600};
  std::atomic<bool> interruptible_{false};
};

}  // namespace crossdev
