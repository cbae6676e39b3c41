// What each of our libraries offers: ops to TensorFlow, and its groups, by id, to Python's ctypes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../core/group.h"

#define CROSSDEV_EXPORT extern "C" __attribute__((visibility("default")))

namespace crossdev {

// Each library defines it. The names of its ops start with it.
extern const char* const kOpPrefix;

int64_t add_group(std::unique_ptr<Transport> transport);
std::shared_ptr<Group> find_group(int64_t id);  // Throws Failure if the group is closed.

// Keeps a text for Python until this thread's next call.
const char* keep(std::string text);

// The message of what `action` throws; empty if it succeeds.
template <typename Action>
const char* error_of(Action action) {
  try {
    action();
    return "";
  } catch (const std::exception& error) {
    return keep(error.what());
  }
}

inline std::vector<std::string> strings(const char** texts, int count) { return {texts, texts + count}; }

}  // namespace crossdev
