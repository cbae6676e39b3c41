// The update of one weight: a short program that is run on every element of it and of its state.
//
// It is run a block at a time. A block of every operand stays in the L1 cache, so the whole
// program costs one pass over memory.
#pragma once

#include <atomic>
#include <cstddef>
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

constexpr uint64_t kBlock = 256;

struct alignas(64) Block {
  float values[kBlock];
};

// How far a worker has come with its parts of an update, so that another can finish them if it dies.
// A block is first computed into `blocks`, and then written, which can be done twice without harm.
struct Journal {
  std::atomic<uint64_t>* position;  // A task's number and an element, and whether its block is computed.
  Block* blocks;                    // One for each operand.
  uint64_t task;

  uint64_t at(uint64_t element) const { return task << 45 | element << 1; }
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
  bool is_shard = false;       // All of it is this worker's, and no other can finish it.
  uint64_t even_rows = 0;      // If there are any, they are shared out evenly. Otherwise the elements are.

  // The elements that it visits. The ranges below count those.
  uint64_t count() const { return by_rows ? touched * width : size; }
  size_t operands() const {
    return state.size() + dense.size() + rows.size() + scalars.size() + static_cast<size_t>(temporaries);
  }
  uint32_t checksum() const;  // Of the weights that it visits.

  // `copy`, if there is one, also gets the new weights, at the numbers of their elements. It may be one of `dense`.
  void run(uint64_t begin, uint64_t end, const Journal& journal, float* copy) const;
  // Does what is left of a `run` that has stopped where its journal says.
  void resume(uint64_t begin, uint64_t end, const Journal& journal, float* copy) const;
  // Takes new weights from another worker's `copy`.
  void take(uint64_t begin, uint64_t end, const float* copy) const;
};

uint32_t checksum_of(const float* values, uint64_t count);

// Runs whole tasks in this process.
void run_here(const std::vector<Task>& tasks, int threads);

}  // namespace crossdev
