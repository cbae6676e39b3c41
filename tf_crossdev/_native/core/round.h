// What a round is, whichever engine carries it.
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

  uint64_t bytes(size_t from_dim = 0) const;
};

enum class Operation : uint32_t { kAllReduce, kAllGather, kBroadcast, kUpdate, kAllToAll };
const char* name_of(Operation operation);

struct Round {
  Operation operation;
  std::string_view label;
  std::vector<Tensor> tensors;
  int64_t divisor = 1;  // All-reduce: divides the sum before it is narrowed.
  int root = 0;         // Broadcast.
  // All-gather: when some worker opens a round that is not optional, this one is called off.
  bool optional = false;
  std::string_view remark = {};  // Explains the label, in words that may differ between workers.

  // Equal on two workers exactly when describe() is without the remark, but for a 2^-64 chance.
  uint64_t fingerprint() const;
  // A line for the operation, then one for each tensor.
  std::string describe() const;
};

// The values are part of the interface to Python.
enum class Fault : uint32_t { kNone = 0, kMismatch = 1, kLost = 2, kTimeout = 3, kOther = 4 };

struct Failure : std::runtime_error {
  Failure(Fault kind, const std::string& message) : std::runtime_error(message), fault(kind) {}
  Fault fault;
};

// The error for bytes from `worker` that no sound worker would send.
Failure malformed(const std::string& worker, const std::string& what);

// The error for workers whose rounds differ. Both lists are by rank.
Failure mismatch(uint64_t round, const std::vector<std::string>& names,
                 const std::vector<std::string>& descriptions);

}  // namespace crossdev
