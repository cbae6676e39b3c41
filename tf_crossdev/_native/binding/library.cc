#include "library.h"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "../core/sum.h"
#include "buffer_pool.h"
#include "call.h"

namespace crossdev {
namespace {

struct Registry {
  struct Entry {
    std::shared_ptr<Group> group;
    pid_t process;
  };
  std::mutex mutex;
  std::map<int64_t, Entry> groups;
  int64_t last_id = 0;
};

// Never destroyed: a collective may still be running when the process exits.
Registry& registry = *new Registry;

const std::string load_error = error_of([] {
  tf::find_functions();
  register_collective_kernels(kOpPrefix);
  register_row_kernels(kOpPrefix);
  register_own_kernels(kOpPrefix);
});

// For calls that have nothing to do once the group is closed, or in a forked process.
template <typename Action>
void if_open(int64_t id, Action action) {
  error_of([&] { action(*find_group(id)); });
}

}  // namespace

const char* keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

int64_t add_group(std::unique_ptr<Transport> transport) {
  auto group = std::make_shared<Group>(std::move(transport));
  std::lock_guard<std::mutex> lock(registry.mutex);
  registry.groups[++registry.last_id] = {std::move(group), getpid()};
  return registry.last_id;
}

std::shared_ptr<Group> find_group(int64_t id) {
  std::lock_guard<std::mutex> lock(registry.mutex);
  const auto entry = registry.groups.find(id);
  if (entry == registry.groups.end()) {
    throw Failure(Fault::kOther, "This group of workers is closed. Make a new strategy, and new "
                                 "models and tf.functions for it.");
  }
  if (entry->second.process != getpid()) {
    throw Failure(Fault::kOther, "A forked process cannot take part in its parent's reductions.");
  }
  return entry->second.group;
}

CROSSDEV_EXPORT const char* crossdev_load_error() { return load_error.c_str(); }

CROSSDEV_EXPORT bool crossdev_reaches_variables() { return tf::GetInputTensorFromVariable && tf::AssignVariable; }

CROSSDEV_EXPORT const char* crossdev_vector_instructions() { return vector_instructions(); }

CROSSDEV_EXPORT void crossdev_set_chunk_bytes(int64_t id, int64_t bytes) {
  if_open(id, [&](Group& group) { group.set_chunk_bytes(static_cast<uint64_t>(bytes)); });
}

CROSSDEV_EXPORT void crossdev_set_waiting(int64_t id, double timeout, bool interruptible) {
  if_open(id, [&](Group& group) { group.transport().set_waiting(timeout, interruptible); });
}

// Makes `alias` a further id of the group, in place of any other. For 0 it takes a new id. Returns it.
CROSSDEV_EXPORT int64_t crossdev_alias(int64_t id, int64_t alias) {
  std::lock_guard<std::mutex> lock(registry.mutex);
  if (!alias) alias = ++registry.last_id;
  registry.groups[alias] = registry.groups[id];
  return alias;
}

CROSSDEV_EXPORT bool crossdev_is_awaited(int64_t id) {
  bool result = false;
  if_open(id, [&](Group& group) { result = group.transport().is_awaited(); });
  return result;
}

CROSSDEV_EXPORT void crossdev_leave_note(int64_t id, const char* text) {
  if_open(id, [&](Group& group) { group.transport().leave_note(text); });
}

CROSSDEV_EXPORT const char* crossdev_take_spans(int64_t id) {
  std::string spans;
  if_open(id, [&](Group& group) { spans = group.take_spans(); });
  return keep(std::move(spans));
}

// `counts` takes the collectives, bytes sent, steps, whether a collective is running, and the nanoseconds for which
// collectives have blocked; `waited` the seconds spent waiting for each worker. Describes the current or last collective.
CROSSDEV_EXPORT const char* crossdev_progress(int64_t id, uint64_t* counts, double* waited) {
  std::string place;
  if_open(id, [&](Group& group) {
    counts[0] = group.collectives();
    counts[1] = group.bytes_sent();
    counts[2] = group.steps();
    counts[3] = group.busy();
    counts[4] = group.blocked_ns();
    for (int rank = 0; rank < group.size(); ++rank) waited[rank] = group.transport().seconds_waited_for(rank);
    place = group.transport().place();
  });
  return keep(place);
}

// An all-reduce of a few integers, in place, without the cost of an op. False if it fails.
CROSSDEV_EXPORT bool crossdev_count(int64_t id, int64_t* numbers, int64_t count, const char* label) {
  char* data = reinterpret_cast<char*>(numbers);
  Collective collective{Operation::kAllReduce, label, {{{"int64", 8, Number::kI64}, {count}, data, data}}};
  return *error_of([&] { find_group(id)->all_reduce(collective); }) == '\0';
}

CROSSDEV_EXPORT const char* crossdev_failure(int64_t id, Fault* fault) {
  try {
    if (auto failure = find_group(id)->transport().failure()) throw *failure;
    *fault = Fault::kNone;
    return "";
  } catch (const Failure& failure) {
    *fault = failure.fault;
    return keep(failure.what());
  }
}

// Copies at most `room` of the failure's ranks, and returns how many it has copied.
CROSSDEV_EXPORT int crossdev_ranks_at_fault(int64_t id, int* ranks, int room) {
  int count = 0;
  if_open(id, [&](Group& group) {
    const Failure failure = group.transport().failure().value();
    count = std::min(room, static_cast<int>(failure.ranks.size()));
    std::copy_n(failure.ranks.begin(), count, ranks);
  });
  return count;
}

CROSSDEV_EXPORT void crossdev_abort(int64_t id, Fault fault, const char* message, const int* ranks, int count) {
  if_open(id, [&](Group& group) { group.transport().fail(Failure(fault, message, {ranks, ranks + count})); });
}

CROSSDEV_EXPORT void crossdev_close(int64_t id) {
  if_open(id, [&](Group& group) {
    group.leave();
    BufferPool::instance().clear();
    std::lock_guard<std::mutex> lock(registry.mutex);
    for (auto entry = registry.groups.begin(); entry != registry.groups.end();) {  // With its aliases.
      entry = entry->second.group.get() == &group ? registry.groups.erase(entry) : std::next(entry);
    }
  });
}

}  // namespace crossdev
