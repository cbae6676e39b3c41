// The description of one collective, and the errors that can end it, for all engines.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace crossdev {

// The arithmetic of an element. A complex number is two floats, and signed integers add like
// unsigned ones. kOpaque values can be moved but not summed.
enum class Number { kOpaque, kF16, kBF16, kF32, kF64, kI8, kI16, kI32, kI64 };

struct Dtype {
  std::string_view name;
  uint64_t bytes;
  Number number;
};

struct Tensor {
  Dtype dtype;
  std::vector<int64_t> dims;
  const char* in = nullptr;
  char* out = nullptr;  // May equal `in`, except in an all-gather or an all-to-all.
  // All-reduce: if there are any, worker r gets only the sums of the rows from bounds[r] up to bounds[r + 1].
  std::vector<int64_t> bounds = {};

  uint64_t bytes(size_t from_dim = 0) const;
};

enum class Operation : uint32_t { kAllReduce, kAllGather, kBroadcast, kUpdate, kAllToAll };

// A label is a noun phrase for the user, such as "the optimizer's update". Details that only serve
// the comparison between workers may follow it, each after a tab. See comm/labels.py.
inline std::string_view without_details(std::string_view label) { return label.substr(0, label.find('\t')); }

// Returns a text such as "collective 181 (all-reduce for the optimizer's update)".
std::string describe_place(uint64_t number, Operation operation, std::string_view label);

struct Collective {
  Operation operation;
  std::string_view label;
  std::vector<Tensor> tensors;
  int64_t divisor = 1;  // All-reduce: divides the sum before it is narrowed.
  int root = 0;         // Broadcast.
  // All-gather: when some worker starts a collective that is not optional, this one is cancelled.
  bool optional = false;

  // Equal on two workers exactly when describe() is, but for a 2^-64 chance.
  uint64_t fingerprint() const;
  // Returns a line with the operation, the label and its details, then a line for each tensor.
  std::string describe() const;
};

// The numbers are those of Fault in errors.py.
enum class Fault : uint32_t { kNone, kMismatch, kLost, kTimeout, kOther, kInterrupted, kConfig, kMalformed };

struct Failure : std::runtime_error {
  Failure(Fault kind, const std::string& message, std::vector<int> at_fault = {})
      : std::runtime_error(message), fault(kind), ranks(std::move(at_fault)) {}
  Fault fault;
  std::vector<int> ranks;  // Of the lost or late workers, in the whole job.
};

// The error for bytes from `worker` that no healthy worker would send.
Failure malformed(const std::string& worker, const std::string& what);

// The error for workers whose collectives differ. Both lists are by rank.
Failure mismatch(uint64_t number, const std::vector<std::string>& names,
                 const std::vector<std::string>& descriptions);

}  // namespace crossdev
