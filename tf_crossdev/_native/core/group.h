// The collectives of a group of workers: packs streamed chunk by chunk through a Transport.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "job_queue.h"
#include "transport.h"
#include "pack.h"
#include "collective.h"
#include "task.h"

namespace crossdev {

// Gives an all-gather's or an all-to-all's tensors their `out`, once rows[tensor * workers + rank] is known.
using Allocate = std::function<void(const std::vector<int64_t>& rows)>;

// The memory in which a host's workers make an update.
class UpdateMemory {
 public:
  virtual ~UpdateMemory() = default;
  // Is called when all workers have arrived, and before any has begun to write.
  virtual void on_agreed() = 0;
  // Returns the same shared memory to all workers. It is zeros at first, and may be that of the last update.
  virtual char* scratch(uint64_t bytes) = 0;
  // Copies the scratch memory and all that the tasks share, replacing any earlier copies.
  virtual void make_copies() = 0;
  // Puts the copies at the addresses of their originals, for this worker alone.
  virtual void use_copies() = 0;
};

// A collective that cannot finish throws Failure, and so do all later ones. Collectives run in the order of
// the calls, whether they are waited for or only started.
class Group {
 public:
  explicit Group(std::unique_ptr<Transport> transport);

  void all_reduce(Collective& collective);
  // Queues an all-reduce for the group's own thread, and returns a ticket for finish(). `owner`
  // keeps the tensors' memory alive, and is released when the collective is over.
  uint64_t start_all_reduce(Collective collective, std::shared_ptr<void> owner);
  void finish(uint64_t ticket);
  void broadcast(Collective& collective);
  // False if the collective was optional and was cancelled; `allocate` is then not called.
  bool all_gather(Collective& collective, const Allocate& allocate);
  // Each worker gets its rows of every worker's tensors, which lie in the order of their receivers.
  // counts[tensor * workers + rank] says how many are for whom.
  void all_to_all(Collective& collective, const std::vector<int64_t>& counts, const Allocate& allocate);
  // Updates weights whose slots all workers share: each computes a part, and all get the result.
  // The first `extras` tensors are all-reduced, and the others only compared. If it throws, it has
  // changed no weight. It may also succeed although the group has failed meanwhile.
  void update(Collective& collective, size_t extras, std::vector<Task> tasks, UpdateMemory& memory);
  // For `on_agreed`. Throws unless all workers give the same checksum for each variable.
  void require_same(const std::vector<int64_t>& checksums, const std::vector<const char*>& names);

  // The same on all workers, before the first collective. Rounded to what an outbox can hold.
  void set_chunk_bytes(uint64_t bytes);

  // Fails the collectives that are still queued, and returns when none uses the transport any more.
  void leave();

  Transport& transport() { return *transport_; }
  int size() const { return transport_->size(); }
  bool busy() const { return busy_; }
  uint64_t steps() const { return steps_; }
  uint64_t collectives() const { return collectives_; }
  uint64_t bytes_sent() const { return bytes_sent_; }
  // How long callers have waited for collectives, without the arithmetic of updates.
  uint64_t blocked_ns() const { return static_cast<uint64_t>(std::max<int64_t>(0, blocked_ns_)); }
  // Returns a line for each collective since the last call: its start and end in nanoseconds, and its label.
  // The first call starts the recording.
  std::string take_spans();

 private:
  using Clock = std::chrono::steady_clock;
  class Blocking;

  template <typename Body>
  bool run(Collective& collective, Body body);
  template <typename Body>
  bool run_now(const Collective& collective, Body body);
  template <typename Fill, typename Where>
  void step(Fill fill, Where route);
  void agree();

  void send(const Collective& collective, const Pack& pack, uint64_t begin, uint64_t length, char* to);
  void sum_range(const Collective& collective, const Pack& pack, uint64_t chunk, uint64_t offset,
                 uint64_t length, char* copy);
  void reduce_whole_chunk(const Collective& collective, const Pack& pack, uint64_t chunk, uint64_t length);
  void reduce_split_chunk(const Collective& collective, const Pack& pack, uint64_t chunk, uint64_t length);
  void reduce(const Collective& collective, size_t count = SIZE_MAX);
  void reduce_scatter(const Collective& collective);
  void divide(std::vector<Task> tasks, UpdateMemory& memory);
  void exchange(Collective& collective, const std::vector<int64_t>& counts, const Allocate& allocate);
  void gather_rows(Collective& collective, const std::vector<int64_t>& rows);
  std::vector<int64_t> gather_numbers(const std::vector<int64_t>& mine);
  std::vector<int64_t> gather_row_counts(const Collective& collective, const std::vector<int64_t>& mine);

  const std::unique_ptr<Transport> transport_;
  uint64_t chunk_bytes_;
  std::vector<const char*> parts_;
  const Collective* unconfirmed_ = nullptr;  // The collective in progress, until the workers have agreed on it.
  std::atomic<bool> busy_{false};
  std::atomic<uint64_t> steps_{0};
  std::atomic<uint64_t> collectives_{0};
  std::atomic<uint64_t> bytes_sent_{0};
  std::atomic<int64_t> blocked_ns_{0};
  std::mutex spans_mutex_;
  std::optional<std::string> spans_;
  std::atomic<uint64_t> tickets_done_{0};  // Started collectives that have succeeded.
  JobQueue started_;                       // Last, since its jobs use all the rest.
};

}  // namespace crossdev
