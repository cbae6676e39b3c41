// The rounds of a group of workers: packs streamed chunk by chunk through a Medium.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "job_queue.h"
#include "medium.h"
#include "pack.h"
#include "round.h"
#include "task.h"

namespace crossdev {

// Gives an all-gather's or an all-to-all's tensors their `out`, once rows[tensor * workers + rank] is known.
using Allocate = std::function<void(const std::vector<int64_t>& rows)>;

// A round that cannot finish throws Failure, and so do all later ones. Rounds run in the order of
// the calls, whether they are waited for or only started.
class Group {
 public:
  explicit Group(std::unique_ptr<Medium> medium);

  void all_reduce(Round& round);
  // Queues an all-reduce for the group's own thread, and returns a ticket for finish(). `owner`
  // keeps the tensors' memory alive, and is let go when the round is over.
  uint64_t start_all_reduce(Round round, std::shared_ptr<void> owner);
  void finish(uint64_t ticket);
  void broadcast(Round& round);
  // False if the round was optional and was called off; `allocate` is then not called.
  bool all_gather(Round& round, const Allocate& allocate);
  // Each worker gets its rows of every worker's tensors, which lie in the order of their receivers.
  // counts[tensor * workers + rank] says how many are for whom.
  void all_to_all(Round& round, const std::vector<int64_t>& counts, const Allocate& allocate);
  // Runs tasks whose slots all workers share, each a part, and gives all the new weights. With
  // `sums`, a task's gradient is this worker's own, and is summed on the way. The round's first
  // `riders` tensors are all-reduced, and the others only compared. `opened` is called when all
  // workers have come, and before any has begun.
  void update(Round& round, size_t riders, const std::vector<Task>& tasks, bool sums,
              const std::function<void()>& opened);

  // The same on all workers, before the first round. Rounded to what an outbox can hold.
  void set_chunk_bytes(uint64_t bytes);

  // Fails the rounds that are still queued, and returns when none uses the medium any more.
  void leave();

  Medium& medium() { return *medium_; }
  int size() const { return medium_->size(); }
  bool busy() const { return busy_; }
  uint64_t steps() const { return steps_; }
  uint64_t rounds() const { return rounds_; }
  uint64_t bytes_sent() const { return bytes_sent_; }

 private:
  template <typename Body>
  bool run(Round& round, Body body);
  template <typename Body>
  bool run_now(const Round& round, Body body);
  template <typename Fill, typename Where>
  void step(Fill fill, Where route);
  void agree();

  void send(const Round& round, const Pack& pack, uint64_t begin, uint64_t length, char* to);
  void sum_range(const Round& round, const Pack& pack, uint64_t chunk, uint64_t offset,
                 uint64_t length, char* copy);
  void reduce_whole_chunk(const Round& round, const Pack& pack, uint64_t chunk, uint64_t length);
  void reduce_split_chunk(const Round& round, const Pack& pack, uint64_t chunk, uint64_t length);
  void reduce(const Round& round, const Pack& pack);
  void divide(const std::vector<Task>& tasks, bool sums);
  void exchange(Round& round, const std::vector<int64_t>& counts, const Allocate& allocate);
  void gather_rows(Round& round, const std::vector<int64_t>& rows);
  std::vector<int64_t> gather_numbers(const std::vector<int64_t>& mine);
  std::vector<int64_t> gather_row_counts(const Round& round, const std::vector<int64_t>& mine);

  const std::unique_ptr<Medium> medium_;
  uint64_t chunk_bytes_;
  std::vector<const char*> parts_;
  const Round* unopened_ = nullptr;  // The round in progress, until the workers have agreed on it.
  std::atomic<bool> busy_{false};
  std::atomic<uint64_t> steps_{0};
  std::atomic<uint64_t> rounds_{0};
  std::atomic<uint64_t> bytes_sent_{0};
  std::atomic<uint64_t> tickets_done_{0};  // Started rounds that have succeeded.
  JobQueue started_;                       // Last, since its jobs use all the rest.
};

}  // namespace crossdev
