// TensorFlow kernels that run a Group's rounds. They know nothing of the engine behind it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "../core/round.h"

namespace crossdev {

// Defined by the engine's library. Throws Failure if the group is closed.
std::shared_ptr<Group> find_group(int64_t id);

// Registers the ops <prefix>AllReduce, <prefix>AllGather and <prefix>Broadcast.
void register_kernels(const std::string& prefix);

}  // namespace crossdev
