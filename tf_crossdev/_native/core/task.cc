#include "task.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <thread>

#include "pack.h"
#include "sum.h"
#include "vectors.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace crossdev {
namespace {

constexpr uint64_t kAhead = 4 * kBlock;  // How far prefetching runs before the arithmetic.
constexpr uint64_t kLine = 64 / sizeof(float);
constexpr uint64_t kMinElementsPerThread = 1 << 18;

constexpr Block kZeros{};

// As TensorFlow's own kernels do. The state of a row that is never touched decays into the
// subnormal numbers, on which some processors are a hundred times slower.
class FlushingToZero : DefaultRounding {
 public:
  FlushingToZero() {
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
    uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
  }
};

// What the next blocks need from memory. It is fetched a little before each instruction, since a
// burst of requests would stall the processor.
struct Upcoming {
  const float* const* blocks;
  size_t count;
};

CROSSDEV_INLINE void execute(const std::vector<Instruction>& program, const float* const* operands, uint64_t n,
                             Upcoming upcoming) {
  const uint64_t lines = upcoming.count * (kBlock / kLine), each = (lines + program.size() - 1) / std::max<size_t>(1, program.size());
  uint64_t line = 0;
  for (const Instruction& instruction : program) {
    for (const uint64_t last = std::min(lines, line + each); line < last; ++line) {
      __builtin_prefetch(upcoming.blocks[line / (kBlock / kLine)] + line % (kBlock / kLine) * kLine);
    }
    float* __restrict out = const_cast<float*>(operands[instruction.out]);
    const float* __restrict a = operands[instruction.in[0]];
    const float* __restrict b = operands[instruction.in[1]];
#define CROSSDEV_EACH(code, expression)                                       \
  case Code::code:                                                            \
    _Pragma("GCC ivdep") _Pragma("GCC unroll 8")                              \
    for (uint64_t i = 0; i < n; ++i) out[i] = (expression);                   \
    break
    switch (instruction.code) {
      CROSSDEV_EACH(kCopy, a[i]);
      CROSSDEV_EACH(kAdd, a[i] + b[i]);
      CROSSDEV_EACH(kSub, a[i] - b[i]);
      CROSSDEV_EACH(kMul, a[i] * b[i]);
      CROSSDEV_EACH(kDiv, a[i] / b[i]);
      CROSSDEV_EACH(kMax, ((a[i] > b[i]) | (a[i] != a[i])) ? a[i] : b[i]);  // NaN wins.
      CROSSDEV_EACH(kMin, ((a[i] < b[i]) | (a[i] != a[i])) ? a[i] : b[i]);
      CROSSDEV_EACH(kPow, std::pow(a[i], b[i]));
      CROSSDEV_EACH(kNeg, -a[i]);
      CROSSDEV_EACH(kAbs, std::fabs(a[i]));
      CROSSDEV_EACH(kSign, a[i] != a[i] ? a[i] : static_cast<float>((a[i] > 0) - (a[i] < 0)));
      CROSSDEV_EACH(kSquare, a[i] * a[i]);
      CROSSDEV_EACH(kSqrt, std::sqrt(a[i]));
      case Code::kSelect:  // By a scalar.
        std::memcpy(out, a[0] != 0 ? b : operands[instruction.in[2]], n * sizeof(float));
    }
#undef CROSSDEV_EACH
  }
}

// An element's factor is odd, so any change to one element shows.
CROSSDEV_INLINE uint32_t checksum_from(const float* values, uint64_t first, uint64_t n) {
  uint32_t total = 0, place = static_cast<uint32_t>(first);
  for (uint64_t i = 0; i < n; ++i) {
    uint32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    total += (bits ^ bits >> 16) * (2 * place++ + 1);
  }
  return total;
}

// Calls visit(place in the range, place in the weight, length) for each contiguous run of a range.
template <typename Visit>
void for_each_run(const Task& task, uint64_t begin, uint64_t length, Visit visit) {
  if (!task.by_rows) return visit(0, begin, length);
  for (uint64_t done = 0, row = begin / task.width, column = begin % task.width; done < length; ++row, column = 0) {
    const uint64_t n = std::min(task.width - column, length - done);
    visit(done, static_cast<uint64_t>(task.indices[row]) * task.width + column, n);
    done += n;
  }
}

void copy_floats(float* to, const float* from, uint64_t count) {
  if (count) std::memcpy(to, from, count * sizeof(float));  // An empty array may have no address.
}

// A block of a sparse gradient as if it were dense. `row` is the first that does not end before it.
const float* spread(const Task& task, const float* rows, uint64_t row, uint64_t begin, uint64_t n, Block& block) {
  const float* result = kZeros.values;
  for (; row < task.touched; ++row) {
    const uint64_t start = static_cast<uint64_t>(task.indices[row]) * task.width;
    if (start >= begin + n) break;
    if (result != block.values) block = kZeros;
    result = block.values;
    const uint64_t from = std::max(start, begin), to = std::min(start + task.width, begin + n);
    copy_floats(block.values + (from - begin), rows + row * task.width + (from - start), to - from);
  }
  return result;
}

// Copies a block of the touched rows together, and prefetches a later one.
const float* gather_block(const Task& task, const float* from, uint64_t at, uint64_t n, uint64_t end, Block& block) {
  const uint64_t ahead = std::min(at + kAhead, end);
  for_each_run(task, ahead, std::min(kBlock, end - ahead), [&](uint64_t, uint64_t place, uint64_t m) {
    for (uint64_t i = 0; i < m; i += kLine) __builtin_prefetch(from + place + i);
  });
  for_each_run(task, at, n, [&](uint64_t i, uint64_t place, uint64_t m) { copy_floats(block.values + i, from + place, m); });
  return block.values;
}

void scatter_block(const Task& task, float* to, uint64_t at, uint64_t n, const float* values) {
  for_each_run(task, at, n, [&](uint64_t i, uint64_t place, uint64_t m) { copy_floats(to + place, values + i, m); });
}

CROSSDEV_INLINE void copy_block(float* __restrict to, const float* __restrict from, uint64_t n) {
  uint64_t i = 0;
  for (; i + kLine <= n; i += kLine) std::memcpy(to + i, from + i, kLine * sizeof(float));
  copy_floats(to + i, from + i, n - i);
}

// A result is in a temporary's block, unless it is the old value.
CROSSDEV_INLINE void write_block(const Task& task, uint64_t at, uint64_t n, const Block* blocks, float* copy) {
  if (copy && task.results[0] != 0) copy_block(copy + at, blocks[task.results[0]].values, n);
  for (size_t s = 0; s < task.state.size(); ++s) {
    if (task.results[s] == static_cast<int64_t>(s)) continue;
    if (!task.by_rows) copy_block(task.state[s] + at, blocks[task.results[s]].values, n);
    if (task.by_rows) scatter_block(task, task.state[s], at, n, blocks[task.results[s]].values);
  }
}

// Whoever sees the position sees all earlier writes, and whoever sees a later write sees the position.
CROSSDEV_INLINE void record(const Journal& journal, uint64_t position) {
  journal.position->store(position, std::memory_order_release);
#ifdef __x86_64__  // It keeps stores in order, unless the compiler moves them.
  std::atomic_signal_fence(std::memory_order_seq_cst);
#else
  __sync_synchronize();
#endif
}

}  // namespace

void Task::run(uint64_t begin, uint64_t end, const Journal& journal, float* copy) const {
  const FlushingToZero flushing;
  const size_t first_dense = state.size(), first_rows = first_dense + dense.size();
  const size_t first_scalar = first_rows + rows.size();
  Block* const blocks = journal.blocks;
  std::vector<const float*> inputs, upcoming(state.size() + dense.size());
  for (size_t i = 0; i < operands(); ++i) inputs.push_back(blocks[i].values);
  for (size_t i = 0; i < scalars.size(); ++i) std::fill_n(blocks[first_scalar + i].values, kBlock, scalars[i]);
  uint64_t row = static_cast<uint64_t>(
      std::lower_bound(indices, indices + touched, static_cast<int64_t>(begin / width)) - indices);

  auto run_block = [&](uint64_t at, uint64_t n) __attribute__((always_inline)) {
    const uint64_t ahead = at + kAhead;
    size_t streams = 0;
    if (ahead + kBlock <= end) {
      for (size_t s = 0; s < state.size() && !by_rows; ++s) upcoming[streams++] = state[s] + ahead;
      for (const float* gradient : dense) upcoming[streams++] = gradient + ahead;
    }
    for (size_t s = 0; s < state.size(); ++s) {
      inputs[s] = by_rows ? gather_block(*this, state[s], at, n, end, blocks[s]) : state[s] + at;
    }
    for (size_t d = 0; d < dense.size(); ++d) inputs[first_dense + d] = dense[d] + at;
    while (!by_rows && row < touched && static_cast<uint64_t>(indices[row] + 1) * width <= at) ++row;
    for (size_t r = 0; r < rows.size(); ++r) {
      inputs[first_rows + r] = by_rows ? rows[r] + at : spread(*this, rows[r], row, at, n, blocks[first_rows + r]);
    }

    execute(program, inputs.data(), n, {upcoming.data(), streams});
    record(journal, journal.at(at) + 1);
    write_block(*this, at, n, blocks, copy);
    record(journal, journal.at(at + n));
  };
  // With a constant length, the loops over a block are unrolled.
  const uint64_t rest = end - (end - begin) % kBlock;
  CROSSDEV_VECTORIZED(for (uint64_t at = begin; at < rest; at += kBlock) run_block(at, kBlock));
  if (rest < end) run_block(rest, end - rest);
}

void Task::resume(uint64_t begin, uint64_t end, const Journal& journal, float* copy) const {
  const uint64_t position = std::clamp(journal.position->load(), journal.at(begin), journal.at(end));
  uint64_t at = (position - journal.at(0)) / 2;
  if (position % 2) {
    const uint64_t n = std::min(kBlock, end - at);
    write_block(*this, at, n, journal.blocks, copy);
    record(journal, journal.at(at += n));
  }
  run(at, end, journal, copy);
}

void Task::take(uint64_t begin, uint64_t end, const float* copy) const {
  if (results[0] == 0) return;
  for_each_run(*this, begin, end - begin, [&](uint64_t i, uint64_t place, uint64_t m) { copy_floats(state[0] + place, copy + begin + i, m); });
}

uint32_t Task::checksum() const {
  uint32_t total = 0;
  for_each_run(*this, 0, count(), [&](uint64_t i, uint64_t place, uint64_t m) {
    CROSSDEV_VECTORIZED(total += checksum_from(state[0] + place, i, m));
  });
  return total;
}

uint32_t checksum_of(const float* values, uint64_t count) {
  uint32_t total = 0;
  CROSSDEV_VECTORIZED(total = checksum_from(values, 0, count));
  return total;
}

void run_here(const std::vector<Task>& tasks, int threads) {
  Pack pack;
  size_t operands = 0;
  for (const Task& task : tasks) {
    pack.add(task.count() * sizeof(float));
    operands = std::max(operands, task.operands());
  }
  const uint64_t count = std::clamp<uint64_t>(pack.bytes() / sizeof(float) / kMinElementsPerThread, 1, threads);
  const uint64_t each = align_up((pack.bytes() + count - 1) / count);
  auto work = [&](uint64_t thread) {
    std::atomic<uint64_t> position;
    std::vector<Block> blocks(operands);
    pack.for_each_piece(thread * each, each, [&](const Piece& piece) {
      const uint64_t begin = piece.in_tensor / sizeof(float);
      tasks[piece.tensor].run(begin, begin + piece.bytes / sizeof(float), {&position, blocks.data(), 0}, nullptr);
    });
  };
  std::vector<std::thread> helpers;
  for (uint64_t thread = 1; thread < count; ++thread) helpers.emplace_back(work, thread);
  work(0);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace crossdev
