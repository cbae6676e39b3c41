// The collective in which each worker of a host updates its part of the weights. It happens whole or not at all.
//
// First each worker puts the gradients of its part into shared memory. One word then decides for all
// whether the update happens. If it does, each writes its part in place. A worker that misses another
// at the end takes a private copy of the shared memory, and finishes all parts there by itself.
#include <algorithm>

#include "group.h"

namespace crossdev {
namespace {

constexpr Dtype kFloat32{"float32", 4, Number::kF32};
constexpr uint64_t kAligned = kAlignment / sizeof(float);

// The layout of the scratch memory: the decision, each worker's journal, and an array for each task that needs one.
// That holds first the sum of the gradients, and then the new values of a weight that is not shared.
class Scratch {
 public:
  Scratch(const std::vector<Task>& tasks, int workers, UpdateMemory& memory) {
    size_t operands = 0;
    for (const Task& task : tasks) operands = std::max(operands, task.operands());
    journal_bytes_ = kAlignment + operands * sizeof(Block);
    uint64_t end = kAlignment + static_cast<uint64_t>(workers) * journal_bytes_;
    for (const Task& task : tasks) {
      arrays_.push_back(end);
      if (task.sums || !task.shares_weight) end += align_up(task.count() * sizeof(float));
    }
    data_ = memory.scratch(end);
  }

  float* array(size_t task) const { return reinterpret_cast<float*>(data_ + arrays_[task]); }

  Journal journal(int rank, size_t task = 0) const {
    char* own = data_ + kAlignment + static_cast<uint64_t>(rank) * journal_bytes_;
    return {reinterpret_cast<std::atomic<uint64_t>*>(own), reinterpret_cast<Block*>(own + kAlignment), task};
  }

  // Returns whether the update of this collective happens. The first worker to ask has its wish.
  bool decide(uint64_t collective, bool wish) const {
    auto& decision = *reinterpret_cast<std::atomic<uint64_t>*>(data_);
    uint64_t seen = decision.load();
    while (seen / 2 < collective && !decision.compare_exchange_weak(seen, 2 * collective + wish)) {}
    return seen / 2 < collective ? wish : seen % 2 != 0;
  }

 private:
  char* data_;
  uint64_t journal_bytes_;
  std::vector<uint64_t> arrays_;
};

// Where a worker's part begins. For rows, it is even_bound in _util/tensors/packing.py.
uint64_t bound(const Task& task, int rank, int workers) {
  const uint64_t r = static_cast<uint64_t>(rank), n = static_cast<uint64_t>(workers), rows = task.even_rows;
  if (rows) return (rows / n * r + std::min(rows % n, r)) * (task.size / rows);
  return std::min(task.count(), r * (((task.count() + n - 1) / n + kAligned - 1) / kAligned * kAligned));
}

}  // namespace

void Group::divide(std::vector<Task> tasks, UpdateMemory& memory) {
  const int own = transport_->rank();
  const Scratch scratch(tasks, size(), memory);
  scratch.journal(own).position->store(0);

  Collective sums{Operation::kAllReduce, {}, {}};
  std::vector<int64_t> checksums;
  std::vector<const char*> names;
  for (size_t i = 0; i < tasks.size(); ++i) {
    Task& task = tasks[i];
    checksums.push_back(task.shares_weight ? 0 : task.checksum());  // The update would blend weights that differ.
    names.push_back(task.name);
    if (!task.sums) continue;
    Tensor terms{kFloat32, {static_cast<int64_t>(task.count())}, reinterpret_cast<const char*>(task.dense[0]),
                 reinterpret_cast<char*>(scratch.array(i))};
    for (int rank = 0; rank <= size(); ++rank) terms.bounds.push_back(static_cast<int64_t>(bound(task, rank, size())));
    sums.tensors.push_back(std::move(terms));
    task.dense[0] = scratch.array(i);
  }
  reduce_scatter(sums);

  auto run_parts = [&](int rank) {
    const auto start = Clock::now();
    for (size_t i = 0; i < tasks.size(); ++i) {
      const Task& task = tasks[i];
      if (task.is_shard && rank != own) continue;
      const uint64_t begin = task.is_shard ? 0 : bound(task, rank, size());
      const uint64_t end = task.is_shard ? task.count() : bound(task, rank + 1, size());
      task.resume(begin, end, scratch.journal(rank, i), task.shares_weight ? nullptr : scratch.array(i));
    }
    blocked_ns_ -= std::chrono::nanoseconds(Clock::now() - start).count();
  };
  auto positions = [&] {
    std::vector<uint64_t> all;
    for (int rank = 0; rank < size(); ++rank) all.push_back(scratch.journal(rank).position->load());
    return all;
  };
  try {
    require_same(checksums, names);
    if (scratch.decide(collectives_ + 1, true)) run_parts(own);
    gather_numbers({0});  // If a worker has decided against it, that one fails this.
  } catch (const Failure& failure) {
    if (!scratch.decide(collectives_ + 1, false)) throw;
    transport_->fail(failure);  // The next collective reports it.
    for (std::vector<uint64_t> before; before != positions();) {  // A late worker may still be writing.
      before = positions();
      memory.make_copies();
    }
    memory.use_copies();
    for (int rank = 0; rank < size(); ++rank) run_parts(rank);
  }
  for (size_t i = 0; i < tasks.size(); ++i) {
    const Task& task = tasks[i];
    if (task.shares_weight) continue;
    task.take(0, bound(task, own, size()), scratch.array(i));
    task.take(bound(task, own + 1, size()), task.count(), scratch.array(i));
  }
}

void Group::require_same(const std::vector<int64_t>& checksums, const std::vector<const char*>& names) {
  const size_t workers = static_cast<size_t>(size());
  const std::vector<int64_t> everyones = gather_numbers(checksums);
  for (size_t i = 0; i < everyones.size(); ++i) {
    if (everyones[i] == everyones[i - i % workers]) continue;
    throw Failure(Fault::kMismatch, transport_->names()[0] + " and " + transport_->names()[i % workers] +
                  " held different values of " + names[i / workers] + " before this update."
                  "\nLook for code that sets it on some workers only, such as set_weights or load_weights.");
  }
}

}  // namespace crossdev
