// Stresses the shared-memory protocol without TensorFlow. Workers are threads over one block of
// memory, so that the sanitizers see every access. Exits with 0 if all is well.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>

#include "../../tf_crossdev/_native/core/group.h"
#include "../../tf_crossdev/_native/shm/transport.h"

using namespace crossdev;

#define CHECK(condition) \
  ((condition) ? (void)0 : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::_Exit(1)))

namespace {

constexpr Dtype kInt32{"int32", 4, Number::kI32};
constexpr int kCollectives = 12;
constexpr size_t kLongestSlot = 600, kScratch = 16384;

struct Death {};

// Dies before or after one of its steps, leaving rubbish where it was still allowed to write.
class DyingTransport : public ShmTransport {
 public:
  using ShmTransport::ShmTransport;
  int points_until_death = -1;

  void step(const Route& route, const Header* header) override {
    maybe_die();
    ShmTransport::step(route, header);
    maybe_die();
  }

 private:
  void maybe_die() {
    if (points_until_death-- != 0) return;
    std::memset(outbox(), 0x7f, 4096);
    throw Death();
  }
};

int32_t value(int rank, int collective, size_t tensor, size_t i) {
  return static_cast<int32_t>(1000003 * rank + 1009 * collective + 31 * tensor + i);
}

// Threads cannot have private copies at one address, so a survivor gives up where it would make them.
struct ThreadMemory : UpdateMemory {
  ThreadMemory(Group& own, float* shared) : group(own), memory(shared) {}
  void on_agreed() override {}
  char* scratch(uint64_t) override { return reinterpret_cast<char*>(align_up(reinterpret_cast<uintptr_t>(memory))); }
  void make_copies() override { throw *group.transport().failure(); }
  void use_copies() override {}

  Group& group;
  float* memory;
};

// slot += gradient; weight -= 2 * slot. The slots of all collectives are in memory that workers share.
void run_update(Group& group, int rank, std::mt19937& random, float* slots) {
  const size_t count = 1 + random() % 3;
  const float workers = static_cast<float>(group.size());
  std::vector<std::vector<float>> weights(count), gradients(count);
  std::vector<Task> tasks(count);
  for (size_t t = 0; t < count; ++t) {
    const size_t length = random() % 3 ? random() % kLongestSlot : 0;
    weights[t].assign(length, 1);
    for (size_t i = 0; i < length; ++i) gradients[t].push_back(static_cast<float>(rank + i));
    Task& task = tasks[t];
    task.state = {weights[t].data(), slots + t * kLongestSlot};
    task.dense = {gradients[t].data()};
    task.scalars = {2};
    task.temporaries = 3;
    task.program = {{Code::kAdd, 4, {1, 2, 0}}, {Code::kMul, 5, {3, 4, 0}}, {Code::kSub, 6, {0, 5, 0}}};
    task.results = {6, 4};
    task.size = length;
    task.sums = true;
  }
  Collective collective{Operation::kUpdate, "stress", {}};
  ThreadMemory memory(group, slots + 3 * kLongestSlot);
  group.update(collective, 0, tasks, memory);
  for (size_t t = 0; t < count; ++t) {
    for (size_t i = 0; i < weights[t].size(); ++i) {
      const float total = workers * static_cast<float>(i) + workers * (workers - 1) / 2;
      CHECK(tasks[t].state[1][i] == total && weights[t][i] == 1 - 2 * total);
    }
  }
}

// One collective, drawn alike on all workers. Buffers are of exactly the right size.
void run_collective(Group& group, int rank, int number, unsigned seed, float* slots, bool in_background) {
  std::mt19937 random(seed + number);
  const int workers = group.size();
  Collective collective{static_cast<Operation>(random() % 4), "stress", {}};
  if (collective.operation == Operation::kUpdate) return run_update(group, rank, random, slots);
  collective.root = collective.operation == Operation::kBroadcast ? static_cast<int>(random() % workers) : 0;
  const bool gathers = collective.operation == Operation::kAllGather;
  const bool in_place = !gathers && random() % 2;
  const size_t count = 1 + random() % 4;

  std::vector<std::vector<int32_t>> ins(count), outs(count), expected(count);
  for (size_t t = 0; t < count; ++t) {
    size_t length = random() % 3 ? random() % 300 : 0;
    for (int worker = 0; worker < workers; ++worker) {
      if (gathers) length = random() % 100;
      if (!gathers) expected[t].resize(length);
      for (size_t i = 0; i < length; ++i) {
        const int32_t theirs = value(worker, number, t, i);
        if (worker == rank) ins[t].push_back(theirs);
        if (gathers) {
          expected[t].push_back(theirs);
        } else if (collective.operation == Operation::kAllReduce || worker == collective.root) {
          expected[t][i] += theirs;
        }
      }
    }
    ins[t].shrink_to_fit();
    outs[t].resize(expected[t].size());
    collective.tensors.push_back({kInt32, {static_cast<int64_t>(ins[t].size())},
                             reinterpret_cast<char*>(ins[t].data()),
                             reinterpret_cast<char*>((in_place ? ins : outs)[t].data())});
    if (collective.operation != Operation::kAllReduce || random() % 2) continue;
    std::vector<int64_t>& bounds = collective.tensors[t].bounds;
    bounds = {0, static_cast<int64_t>(length)};
    for (int worker = 1; worker < workers; ++worker) bounds.push_back(static_cast<int64_t>(random() % (length + 1)));
    std::sort(bounds.begin(), bounds.end());
    for (int64_t i = 0; i < bounds.back(); ++i) {  // The rows of the others stay as they are.
      if (i < bounds[rank] || i >= bounds[rank + 1]) expected[t][i] = (in_place ? ins : outs)[t][i];
    }
  }
  switch (collective.operation) {
    case Operation::kAllReduce:  // Started or not, it is the same collective to the other workers.
      in_background ? group.finish(group.start_all_reduce(collective, nullptr)) : group.all_reduce(collective);
      break;
    case Operation::kUpdate:
    case Operation::kAllToAll: break;
    case Operation::kBroadcast: group.broadcast(collective); break;
    case Operation::kAllGather: CHECK(group.all_gather(collective, [](const std::vector<int64_t>&) {}));
  }
  CHECK((in_place ? ins : outs) == expected);
}

// Returns how many workers were told of the death.
int run_job(unsigned seed, int victim_lives_for) {
  const int workers = 2 + static_cast<int>(seed % 4);
  const int victim = static_cast<int>(seed / 4 % workers);
  char* memory = static_cast<char*>(std::aligned_alloc(4096, ShmTransport::memory_bytes(workers)));
  for (int rank = 0; rank < workers; ++rank) std::memset(memory + ShmTransport::memory_bytes(rank), 0, 4096);
  std::vector<std::string> names;
  for (int rank = 0; rank < workers; ++rank) names.push_back("worker " + std::to_string(rank));
  std::vector<std::vector<float>> slots(kCollectives, std::vector<float>(3 * kLongestSlot + kScratch));
  std::atomic<bool> dead{false};
  std::atomic<int> told{0};

  auto work = [&](int rank) {
    auto transport = std::make_unique<DyingTransport>(memory, rank, names, [&](int peer) { return peer != victim || !dead; });
    if (rank == victim) transport->points_until_death = victim_lives_for;
    Group group(std::move(transport));
    group.set_chunk_bytes(64 << seed % 5);
    try {
      for (int number = 0; number < kCollectives; ++number) {
        run_collective(group, rank, number, seed * 100, slots[number].data(), rank != victim && number % 2);
      }
      group.transport().leave();
    } catch (const Death&) {
      dead = true;
    } catch (const Failure& failure) {
      CHECK(failure.fault == Fault::kLost && failure.ranks == std::vector<int>{victim});
      CHECK(std::strstr(failure.what(), (names[victim] + " died").c_str()));
      ++told;
    }
  };
  std::vector<std::thread> threads;
  for (int rank = 0; rank < workers; ++rank) threads.emplace_back(work, rank);
  for (std::thread& thread : threads) thread.join();
  std::free(memory);
  return told;
}

// Stops a task's run at each point of its journal, with a block half written, and lets another finish it.
void check_resuming() {
  constexpr uint64_t kSize = 3 * kBlock + 5, kBegin = 16;
  for (uint64_t stop = kBegin; stop <= kSize; stop += kBlock) {
    for (const bool is_computed : {false, true}) {
      std::vector<float> weight(kSize, 1), gradient(kSize, 2), copy(kSize);
      Task task;
      task.state = {weight.data()};
      task.dense = {gradient.data()};
      task.temporaries = 1;
      task.program = {{Code::kAdd, 2, {0, 1, 0}}};
      task.results = {2};
      task.size = kSize;
      std::atomic<uint64_t> position{0};
      std::vector<Block> blocks(task.operands());
      const Journal journal{&position, blocks.data(), 7};
      task.run(kBegin, std::min(kSize, stop + is_computed * kBlock), journal, copy.data());
      if (is_computed) {
        position = journal.at(stop) + 1;
        weight[stop + 1] = 1;
      }
      task.resume(kBegin, kSize, journal, copy.data());
      for (uint64_t i = 0; i < kSize; ++i) CHECK(weight[i] == (i < kBegin ? 1 : 3) && copy[i] == (i < kBegin ? 0 : 3));
    }
  }
}

void check_offsets_beyond_32_bits() {
  constexpr uint64_t kLarge = (uint64_t{1} << 33) + 4;
  CHECK((Tensor{kInt32, {3, int64_t{1} << 31}}.bytes() == uint64_t{12} << 31));
  Pack pack;
  for (uint64_t bytes : {uint64_t{12}, kLarge, uint64_t{0}, uint64_t{8}}) pack.add(bytes);
  const uint64_t last_start = 64 + (uint64_t{1} << 33) + 64;
  CHECK(pack.bytes() == last_start + 8);
  std::vector<Piece> pieces;
  pack.for_each_piece(last_start - 128, 256, [&](const Piece& piece) { pieces.push_back(piece); });
  CHECK(pieces.size() == 2);
  CHECK(pieces[0].tensor == 1 && pieces[0].in_tensor == kLarge - 68 && pieces[0].bytes == 68);
  CHECK(pieces[1].tensor == 3 && pieces[1].in_range == 128 && pieces[1].bytes == 8);
}

}  // namespace

int main() {
  check_offsets_beyond_32_bits();
  check_resuming();
  for (unsigned seed = 0; seed < 40; ++seed) CHECK(run_job(seed, -1) == 0);
  // Every collective has a step, so a victim that dies this early is missed by all the others.
  for (unsigned seed = 0; seed < 3 * kCollectives; ++seed) {
    CHECK(run_job(seed, static_cast<int>(seed % (2 * kCollectives - 2))) == 1 + static_cast<int>(seed % 4));
  }
  std::puts("ok");
}
