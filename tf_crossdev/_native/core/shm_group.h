// The rounds of the shm engine: packs streamed chunk by chunk through the workers' outboxes.
#pragma once

#include <atomic>
#include <cstdint>

#include "lockstep.h"
#include "pack.h"
#include "round.h"

namespace crossdev {

class ShmGroup : public Group {
 public:
  // See Lockstep for the arguments.
  ShmGroup(char* memory, int rank, std::vector<std::string> names, std::function<bool(int)> alive);

  int size() const override { return lockstep_.size(); }
  void all_reduce(Round& round) override;
  void broadcast(Round& round) override;
  bool all_gather(Round& round, const Allocate& allocate) override;
  void abort(const Failure& failure) override { lockstep_.fail(failure); }

  // The same on all workers, before the first round. Rounded to what an outbox can hold.
  void set_chunk_bytes(uint64_t bytes);

  Lockstep& lockstep() { return lockstep_; }
  uint64_t rounds() const { return rounds_; }
  uint64_t bytes_sent() const { return bytes_sent_; }

 private:
  template <typename Body>
  bool run(Round& round, Body body);
  template <typename Fill>
  void step(Fill fill);
  void agree();

  void send(const Round& round, const Pack& pack, uint64_t begin, uint64_t length, char* to);
  void sum_range(const Round& round, const Pack& pack, uint64_t chunk, uint64_t offset,
                 uint64_t length, char* copy);
  void reduce_whole_chunk(const Round& round, const Pack& pack, uint64_t chunk, uint64_t length);
  void reduce_split_chunk(const Round& round, const Pack& pack, uint64_t chunk, uint64_t length);
  void gather_rows(Round& round, const std::vector<int64_t>& rows);
  std::vector<int64_t> gather_numbers(const std::vector<int64_t>& mine);

  Lockstep lockstep_;
  uint64_t chunk_bytes_ = kOutboxBytes;
  const Round* unopened_ = nullptr;  // The round in progress, until the workers have agreed on it.
  std::atomic<bool> busy_{false};
  std::atomic<uint64_t> rounds_{0};
  std::atomic<uint64_t> bytes_sent_{0};
};

}  // namespace crossdev
