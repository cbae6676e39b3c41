// The update of one weight: a short program that is run on every element of it and of its state.
//
// It is run a block at a time. A block of every operand stays in the L1 cache, so the whole
// program costs one pass over memory.
#pragma once

#include <cstdint>
#include <vector>

namespace crossdev {

// The numbers are those of _CODES in compiler/update/programs.py.
enum class Code : int64_t { kCopy, kAdd, kSub, kMul, kDiv, kMax, kMin, kPow, kNeg, kAbs, kSign, kSquare, kSqrt, kSelect };

// Operands are numbered in the order of Task's fields: state, dense, rows, scalars, temporaries.
struct Instruction {
  Code code;
  int64_t out;  // A temporary, and none of the inputs.
  int64_t in[3];
};

struct Task {
  const char* name = "";            // Of the weight, for messages.
  std::vector<float*> state;        // The weight, then the optimizer's slots. Each has `size` elements.
  std::vector<const float*> dense;  // Gradients of that size.
  std::vector<const float*> rows;   // Sparse gradients: a row for each of `indices`, else zero.
  std::vector<float> scalars;
  int64_t temporaries = 0;
  std::vector<Instruction> program;
  std::vector<int64_t> results;  // For each of `state`, a temporary or itself.

  uint64_t size = 0;
  uint64_t width = 1;                // Of a row.
  const int64_t* indices = nullptr;  // Ascending and distinct.
  uint64_t touched = 0;              // How many there are.
  bool by_rows = false;              // The other rows stay as they are, so only these are visited.

  // How a host's workers divide it.
  bool sums = false;           // The first of `dense` is only this worker's term of a sum.
  bool shares_weight = false;  // The weight lies in shared memory, as the slots do.
  bool is_sliced = false;      // This worker's part is given, and `dense` hold only that.
  uint64_t slice_begin = 0, slice_length = 0;

  // The elements that it visits. The ranges below count those.
  uint64_t count() const { return by_rows ? touched * width : size; }

  // These two return a checksum of the weights that they replace. The checksums of ranges add up.

  // With `parts`, their sum takes the place of the first dense gradient. `copy` gets the new
  // weights, and may be one of the parts. Both start at `begin`. Without it the checksum is 0.
  uint32_t run(uint64_t begin, uint64_t length, const std::vector<const float*>& parts, float* copy) const;
  // Takes new weights that another worker has computed.
  uint32_t take(uint64_t begin, uint64_t length, const float* weights) const;
};

uint32_t checksum_of(const float* values, uint64_t count);

// Runs whole tasks in this process.
void run_here(const std::vector<Task>& tasks, int threads);

}  // namespace crossdev
