#include "library.h"

#include <unistd.h>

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

// Never destroyed: a round may still be running when the process exits.
Registry& registry = *new Registry;

const std::string load_error = error_of([] {
  tf::find_functions();
  register_round_kernels(kOpPrefix);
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

int64_t add_group(std::unique_ptr<Medium> medium) {
  auto group = std::make_shared<Group>(std::move(medium));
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
  if_open(id, [&](Group& group) { group.medium().set_waiting(timeout, interruptible); });
}

// `counts` takes the rounds, bytes sent, steps and whether a round is running; `waited` the
// seconds spent waiting for each worker. Returns where this worker stands.
CROSSDEV_EXPORT const char* crossdev_progress(int64_t id, uint64_t* counts, double* waited) {
  std::string place;
  if_open(id, [&](Group& group) {
    counts[0] = group.rounds();
    counts[1] = group.bytes_sent();
    counts[2] = group.steps();
    counts[3] = group.busy();
    for (int rank = 0; rank < group.size(); ++rank) waited[rank] = group.medium().seconds_waited_for(rank);
    place = group.medium().place();
  });
  return keep(place);
}

// An all-reduce of a few integers, in place, without the cost of an op. False if it fails.
CROSSDEV_EXPORT bool crossdev_count(int64_t id, int64_t* numbers, int64_t count, const char* label) {
  char* data = reinterpret_cast<char*>(numbers);
  Round round{Operation::kAllReduce, label, {{{"int64", 8, Number::kI64}, {count}, data, data}}};
  return *error_of([&] { find_group(id)->all_reduce(round); }) == '\0';
}

CROSSDEV_EXPORT const char* crossdev_failure(int64_t id, Fault* fault) {
  try {
    if (auto failure = find_group(id)->medium().failure()) throw *failure;
    *fault = Fault::kNone;
    return "";
  } catch (const Failure& failure) {
    *fault = failure.fault;
    return keep(failure.what());
  }
}

CROSSDEV_EXPORT void crossdev_abort(int64_t id, Fault fault, const char* message) {
  if_open(id, [&](Group& group) { group.medium().fail(Failure(fault, message)); });
}

CROSSDEV_EXPORT void crossdev_close(int64_t id) {
  if_open(id, [&](Group& group) {
    group.leave();
    BufferPool::instance().clear();
    std::lock_guard<std::mutex> lock(registry.mutex);
    registry.groups.erase(id);
  });
}

}  // namespace crossdev
