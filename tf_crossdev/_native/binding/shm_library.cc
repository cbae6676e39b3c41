// The shm library's entry points: its ops for TensorFlow, and its groups for Python's ctypes.
#include <unistd.h>

#include <map>
#include <mutex>

#include "../core/segment.h"
#include "../core/shm_group.h"
#include "../core/sum.h"
#include "buffer_pool.h"
#include "kernels.h"

#define CROSSDEV_EXPORT extern "C" __attribute__((visibility("default")))

namespace crossdev {
namespace {

struct Attached {
  Attached(int fd, int rank, const std::vector<std::string>& names)
      : segment(fd, Lockstep::memory_bytes(static_cast<int>(names.size())), rank),
        group(segment.memory(), rank, names, [this](int peer) { return segment.alive(peer); }) {}

  const pid_t process = getpid();
  Segment segment;
  ShmGroup group;
};

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<Attached>> groups;
  int64_t last_id = 0;
};

// Never destroyed: a round may still be running when the process exits.
Registry& registry = *new Registry;

// The text behind the pointer that an exported function returned last.
thread_local std::string returned_text;
const char* keep(std::string text) { return (returned_text = std::move(text)).c_str(); }

std::shared_ptr<ShmGroup> find(int64_t id) {
  std::lock_guard<std::mutex> lock(registry.mutex);
  const auto entry = registry.groups.find(id);
  if (entry == registry.groups.end()) {
    throw Failure(Fault::kOther, "This group of workers is closed. Make a new strategy, and new "
                                 "models and tf.functions for it.");
  }
  if (entry->second->process != getpid()) {
    throw Failure(Fault::kOther, "A forked process cannot take part in its parent's reductions.");
  }
  return {entry->second, &entry->second->group};
}

// For calls that have nothing to do once the group is closed, or in a forked process.
template <typename Action>
void if_open(int64_t id, Action action) {
  try {
    action(*find(id));
  } catch (const Failure&) {
  }
}

const std::string load_error = [] {
  try {
    register_kernels("CrossDevShm");
    return std::string();
  } catch (const std::exception& error) {
    return std::string(error.what());
  }
}();

}  // namespace

std::shared_ptr<Group> find_group(int64_t id) { return find(id); }

CROSSDEV_EXPORT const char* crossdev_load_error() { return load_error.c_str(); }

CROSSDEV_EXPORT const char* crossdev_vector_instructions() { return vector_instructions(); }

CROSSDEV_EXPORT int64_t crossdev_memory_bytes(int workers) {
  return static_cast<int64_t>(Lockstep::memory_bytes(workers));
}

// Takes over `fd`. Returns an error message, which is empty on success.
CROSSDEV_EXPORT const char* crossdev_attach(int fd, int rank, int workers, const char** names,
                                            int64_t* id) {
  try {
    if (workers < 2 || workers > kMaxWorkers || rank < 0 || rank >= workers) {
      close(fd);
      return "the rank or the number of workers is out of range";
    }
    auto attached = std::make_shared<Attached>(fd, rank, std::vector<std::string>(names, names + workers));
    std::lock_guard<std::mutex> lock(registry.mutex);
    registry.groups[*id = ++registry.last_id] = std::move(attached);
    return "";
  } catch (const std::exception& error) {
    return keep(error.what());
  }
}

CROSSDEV_EXPORT void crossdev_set_chunk_bytes(int64_t id, int64_t bytes) {
  if_open(id, [&](ShmGroup& group) { group.set_chunk_bytes(static_cast<uint64_t>(bytes)); });
}

CROSSDEV_EXPORT void crossdev_set_waiting(int64_t id, double timeout, bool interruptible) {
  if_open(id, [&](ShmGroup& group) {
    group.lockstep().set_timeout(timeout);
    group.lockstep().set_interruptible(interruptible);
  });
}

// `waited` has room for a number for each worker.
CROSSDEV_EXPORT void crossdev_stats(int64_t id, int64_t* rounds, int64_t* bytes, double* waited) {
  if_open(id, [&](ShmGroup& group) {
    *rounds = static_cast<int64_t>(group.rounds());
    *bytes = static_cast<int64_t>(group.bytes_sent());
    for (int rank = 0; rank < group.size(); ++rank) waited[rank] = group.lockstep().seconds_waited_for(rank);
  });
}

CROSSDEV_EXPORT const char* crossdev_failure(int64_t id, Fault* fault) {
  try {
    if (auto failure = find(id)->lockstep().failure()) throw *failure;
    *fault = Fault::kNone;
    return "";
  } catch (const Failure& failure) {
    *fault = failure.fault;
    return keep(failure.what());
  }
}

CROSSDEV_EXPORT void crossdev_abort(int64_t id, Fault fault, const char* message) {
  if_open(id, [&](ShmGroup& group) { group.abort(Failure(fault, message)); });
}

CROSSDEV_EXPORT void crossdev_close(int64_t id) {
  if_open(id, [&](ShmGroup& group) {
    group.lockstep().leave();
    BufferPool::instance().clear();
    std::lock_guard<std::mutex> lock(registry.mutex);
    registry.groups.erase(id);
  });
}

}  // namespace crossdev
