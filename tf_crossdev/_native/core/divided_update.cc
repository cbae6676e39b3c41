// The collective in which each worker of a host updates its part of every chunk of the weights.
#include <algorithm>
#include <cstring>

#include "group.h"

namespace crossdev {
namespace {

// Whether its owners need nothing from each other.
bool is_apart(const Task& task) { return task.shares_weight && !task.sums; }

void run_own_part(const Task& task, uint64_t rank, uint64_t workers) {
  if (task.is_sliced) return void(task.run(task.slice_begin, task.slice_length, {}, nullptr));
  const uint64_t part = align_up((task.count() + workers - 1) / workers), begin = std::min(task.count(), rank * part);
  task.run(begin, std::min(part, task.count() - begin), {}, nullptr);
}

}  // namespace

// An outbox has a section for each worker. A step carries this worker's new weights of one chunk in
// its own section, and its gradients of the next chunk in the other sections. So a chunk takes one step.
void Group::divide(const std::vector<Task>& tasks) {
  Pack pack;
  for (const Task& task : tasks) pack.add(is_apart(task) ? 0 : task.count() * sizeof(float));
  const int own = transport_->rank();
  const uint64_t workers = static_cast<uint64_t>(size());
  const uint64_t section = std::max(kAlignment, chunk_bytes_ / workers / kAlignment * kAlignment);
  const uint64_t chunks = (pack.bytes() + section * workers - 1) / (section * workers);

  // Calls visit(task, first element, elements, offset in an outbox) for a worker's part of a chunk.
  auto for_part = [&](uint64_t chunk, int rank, auto visit) {
    const uint64_t begin = chunk * section * workers, r = static_cast<uint64_t>(rank);
    const uint64_t part = std::min(section, align_up((pack.bytes() - begin + workers - 1) / workers));
    pack.for_each_piece(begin + r * part, part, [&](const Piece& piece) {
      visit(tasks[piece.tensor], piece.in_tensor / sizeof(float), piece.bytes / sizeof(float), r * section + piece.in_range);
    });
  };
  auto for_others = [&](auto visit) {
    for (int rank = 0; rank < size(); ++rank) {
      if (rank != own) visit(rank);
    }
  };
  auto received = [&](int rank, uint64_t offset) { return reinterpret_cast<const float*>(transport_->inbox(rank) + offset); };
  std::vector<uint32_t> checksums(tasks.size());  // Of the private weights before the update.
  auto replaced = [&](const Task& task) -> uint32_t& { return checksums[static_cast<size_t>(&task - tasks.data())]; };
  auto take_weights = [&](uint64_t chunk) {
    for_others([&](int rank) {
      for_part(chunk, rank, [&](const Task& task, uint64_t first, uint64_t count, uint64_t offset) {
        if (!task.shares_weight) replaced(task) += task.take(first, count, received(rank, offset));
      });
    });
  };

  std::vector<const float*> parts;
  for (uint64_t chunk = 0; chunk <= chunks; ++chunk) {
    // In this order, since of two workers each one's outbox is its last inbox.
    char* outbox = transport_->outbox();
    uint64_t sent = 0;
    if (chunk >= 2) take_weights(chunk - 2);
    if (chunk >= 1) {
      for_part(chunk - 1, own, [&](const Task& task, uint64_t first, uint64_t count, uint64_t offset) {
        parts.clear();
        for (int rank = 0; task.sums && rank < size(); ++rank) {
          parts.push_back(rank == own ? task.dense[0] + first : received(rank, offset));
        }
        replaced(task) += task.run(first, count, parts, task.shares_weight ? nullptr : reinterpret_cast<float*>(outbox + offset));
        sent += task.shares_weight ? 0 : count;
      });
    }
    for_others([&](int rank) {
      if (chunk == chunks) return;
      for_part(chunk, rank, [&](const Task& task, uint64_t first, uint64_t count, uint64_t offset) {
        if (!task.sums) return;
        std::memcpy(outbox + offset, task.dense[0] + first, count * sizeof(float));
        sent += count;
      });
    });
    bytes_sent_ += sent * sizeof(float);
    transport_->step([&](int, int) { return Span{0, section * workers}; }, nullptr);
    ++steps_;
  }
  if (chunks >= 1) take_weights(chunks - 1);
  std::vector<const char*> names;
  for (const Task& task : tasks) {
    if (is_apart(task)) run_own_part(task, static_cast<uint64_t>(own), workers);
    names.push_back(task.name);
  }
  // From here on the copies are equal, so nothing later could tell that they have been blended.
  // It is also the step after which all may read the shared memory.
  require_same({checksums.begin(), checksums.end()}, names);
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
