#include "group.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "sum.h"

namespace crossdev {
namespace {

// Below this, one step in which everyone sums everything beats a reduce-scatter and an all-gather.
constexpr uint64_t kSplitFromBytes = 32 << 10;

// A result this large leaves the cache before anyone reads it.
constexpr uint64_t kUncachedFromBytes = 16 << 20;

constexpr uint64_t kDescriptionBytes = 256 << 10;

// More than any process can map, and small enough that no sum of sizes or offsets overflows.
constexpr uint64_t kMaxGatheredBytes = uint64_t{1} << 47;

constexpr size_t kMostBytesOfSpans = 64 << 20;

struct Cancelled {};

// The route on which everyone reads the first `bytes` of everyone's outbox.
auto from_all(uint64_t bytes) {
  return [bytes](int, int) { return Span{0, bytes}; };
}

// Of the first `count` tensors, without those that are scattered.
Pack pack_of(const Collective& collective, size_t count = SIZE_MAX) {
  Pack pack;
  for (size_t i = 0; i < std::min(count, collective.tensors.size()); ++i) {
    pack.add(collective.tensors[i].bounds.empty() ? collective.tensors[i].bytes() : 0);
  }
  return pack;
}

// Calls visit(begin, length) for each chunk; once for an empty pack, so that workers still synchronize.
template <typename Visit>
void for_each_chunk(uint64_t total, uint64_t chunk_bytes, Visit visit) {
  uint64_t begin = 0;
  do {
    visit(begin, std::min(chunk_bytes, total - begin));
    begin += chunk_bytes;
  } while (begin < total);
}

void receive(const Collective& collective, const Pack& pack, uint64_t begin, uint64_t length, const char* from) {
  pack.for_each_piece(begin, length, [&](const Piece& piece) {
    std::memcpy(collective.tensors[piece.tensor].out + piece.in_tensor, from + piece.in_range, piece.bytes);
  });
}

void keep(const Collective& collective, const Pack& pack, uint64_t begin, uint64_t length) {
  pack.for_each_piece(begin, length, [&](const Piece& piece) {
    const Tensor& tensor = collective.tensors[piece.tensor];
    if (tensor.out != tensor.in) std::memcpy(tensor.out + piece.in_tensor, tensor.in + piece.in_tensor, piece.bytes);
  });
}

}  // namespace

Group::Group(std::unique_ptr<Transport> transport)
    : transport_(std::move(transport)), chunk_bytes_(transport_->outbox_bytes()), parts_(size()) {}

void Group::set_chunk_bytes(uint64_t bytes) {
  chunk_bytes_ = std::clamp(align_up(bytes), kAlignment, transport_->outbox_bytes());
}

// Counts its own lifetime as time for which a caller is blocked.
class Group::Blocking {
 public:
  Blocking(Group& group, std::string_view label) : group_(group), label_(without_details(label)) {}

  ~Blocking() {
    const int64_t end = now();
    group_.blocked_ns_ += end - start_;
    std::lock_guard<std::mutex> lock(group_.spans_mutex_);
    if (!group_.spans_ || group_.spans_->size() > kMostBytesOfSpans) return;
    *group_.spans_ += std::to_string(start_) + " " + std::to_string(end) + " ";
    group_.spans_->append(label_.substr(0, label_.find('\n'))) += '\n';
  }

 private:
  static int64_t now() { return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count(); }

  Group& group_;
  const std::string_view label_;
  const int64_t start_ = now();
};

std::string Group::take_spans() {
  std::lock_guard<std::mutex> lock(spans_mutex_);
  return std::exchange(spans_, "").value_or("");
}

template <typename Body>
bool Group::run(Collective& collective, Body body) {
  const Blocking blocking(*this, collective.label);
  started_.wait_for_all();
  return run_now(collective, body);
}

template <typename Body>
bool Group::run_now(const Collective& collective, Body body) {
  if (busy_.exchange(true)) {
    transport_->fail(Failure(Fault::kOther, transport_->names()[transport_->rank()] +
                  " started two collectives at once, so their order could differ between workers."
                  "\nRun all reductions from one thread."));
    throw *transport_->failure();
  }
  struct Release {
    std::atomic<bool>& busy;
    ~Release() { busy = false; }
  } release{busy_};

  try {
    if (auto failure = transport_->failure()) throw *failure;
    transport_->enter(collectives_ + 1, collective);
    unconfirmed_ = &collective;
    body();
    ++collectives_;
    return true;
  } catch (const Cancelled&) {
    return false;
  } catch (const Failure& failure) {
    transport_->fail(failure);
    throw;
  }
}

// The first step of a collective also carries its fingerprint, so agreeing costs no step of its own.
template <typename Fill, typename Where>
void Group::step(Fill fill, Where route) {
  do {
    fill(transport_->outbox());
    if (unconfirmed_) {
      const Header header{unconfirmed_->fingerprint(), unconfirmed_->optional};
      transport_->step(std::cref(route), &header);
      agree();
    } else {
      transport_->step(std::cref(route), nullptr);
    }
    ++steps_;
  } while (unconfirmed_);
}

// All workers see the same headers, so all take the same branch.
void Group::agree() {
  const Collective& collective = *unconfirmed_;
  int optional = 0;
  bool same = true;
  for (int rank = 0; rank < size(); ++rank) {
    const Header theirs = transport_->header_of(rank);
    if (theirs.optional > 1) throw malformed(transport_->names()[rank], "an invalid header of a collective");
    optional += static_cast<int>(theirs.optional);
    same &= theirs.fingerprint == transport_->header_of(0).fingerprint;
  }
  if (optional > 0 && optional < size()) {
    if (collective.optional) throw Cancelled();
    return;  // The caller sends this collective's header again.
  }
  unconfirmed_ = nullptr;
  if (same) return;

  const std::string mine = collective.describe();
  char* outbox = transport_->outbox();
  outbox[mine.copy(outbox, kDescriptionBytes - 1)] = '\0';
  transport_->step(from_all(kDescriptionBytes), nullptr);
  std::vector<std::string> descriptions;
  for (int rank = 0; rank < size(); ++rank) {
    const char* text = rank == transport_->rank() ? mine.c_str() : transport_->inbox(rank);
    descriptions.emplace_back(text, strnlen(text, kDescriptionBytes - 1));
  }
  throw mismatch(collectives_ + 1, transport_->names(), descriptions);
}

void Group::send(const Collective& collective, const Pack& pack, uint64_t begin, uint64_t length, char* to) {
  uint64_t sent = 0;
  pack.for_each_piece(begin, length, [&](const Piece& piece) {
    std::memcpy(to + piece.in_range, collective.tensors[piece.tensor].in + piece.in_tensor, piece.bytes);
    sent += piece.bytes;
  });
  bytes_sent_ += sent;
}

// Sums a range of the chunk in the inboxes into the outputs, and into `copy` if there is one.
void Group::sum_range(const Collective& collective, const Pack& pack, uint64_t chunk, uint64_t offset,
                         uint64_t length, char* copy) {
  pack.for_each_piece(chunk + offset, length, [&](const Piece& piece) {
    const Tensor& tensor = collective.tensors[piece.tensor];
    for (int rank = 0; rank < size(); ++rank) {
      parts_[rank] = transport_->inbox(rank) + offset + piece.in_range;
    }
    parts_[transport_->rank()] = tensor.in + piece.in_tensor;
    char* out = tensor.out + piece.in_tensor;
    const bool uncached = pack.bytes() >= kUncachedFromBytes && tensor.out != tensor.in && !copy;
    sum(tensor.dtype.number, parts_.data(), size(), piece.bytes, collective.divisor, out, uncached);
    if (copy) {
      std::memcpy(copy + piece.in_range, out, piece.bytes);
      bytes_sent_ += piece.bytes;
    }
  });
}

void Group::reduce_whole_chunk(const Collective& collective, const Pack& pack, uint64_t chunk,
                                  uint64_t length) {
  step([&](char* outbox) { send(collective, pack, chunk, length, outbox); }, from_all(length));
  sum_range(collective, pack, chunk, 0, length, nullptr);
}

// Each worker sums one part of the chunk and sends the result in a second step.
void Group::reduce_split_chunk(const Collective& collective, const Pack& pack, uint64_t chunk,
                                  uint64_t length) {
  const uint64_t workers = static_cast<uint64_t>(size());
  const uint64_t part = align_up((length + workers - 1) / workers);
  auto start = [&](int rank) { return std::min(length, static_cast<uint64_t>(rank) * part); };
  auto part_of = [&](int rank) { return Span{start(rank), start(rank + 1) - start(rank)}; };
  const Span own = part_of(transport_->rank());
  const uint64_t rest = own.offset + own.bytes;

  step(
      [&](char* outbox) {
        send(collective, pack, chunk, own.offset, outbox);
        send(collective, pack, chunk + rest, length - rest, outbox + rest);
      },
      [&](int, int to) { return part_of(to); });
  step([&](char* outbox) { sum_range(collective, pack, chunk, own.offset, own.bytes, outbox + own.offset); },
       [&](int from, int) { return part_of(from); });
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == transport_->rank()) continue;
    const Span theirs = part_of(rank);
    receive(collective, pack, chunk + theirs.offset, theirs.bytes, transport_->inbox(rank) + theirs.offset);
  }
}

void Group::reduce(const Collective& collective, size_t count) {
  const DefaultRounding rounding;
  const Pack pack = pack_of(collective, count);
  // Between two workers, splitting moves just as many bytes.
  const bool split = size() > 2 && pack.bytes() >= std::min(kSplitFromBytes, 2 * chunk_bytes_);
  for_each_chunk(pack.bytes(), chunk_bytes_, [&](uint64_t chunk, uint64_t length) {
    if (split) {
      reduce_split_chunk(collective, pack, chunk, length);
    } else {
      reduce_whole_chunk(collective, pack, chunk, length);
    }
  });
  const auto is_scattered = [](const Tensor& tensor) { return !tensor.bounds.empty(); };
  if (std::any_of(collective.tensors.begin(), collective.tensors.end(), is_scattered)) reduce_scatter(collective);
}

void Group::all_reduce(Collective& collective) {
  run(collective, [&] { reduce(collective); });
}

uint64_t Group::start_all_reduce(Collective collective, std::shared_ptr<void> owner) {
  std::string label(collective.label);
  return started_.add([this, own = std::move(collective), text = std::move(label), held = std::move(owner)]() mutable {
    own.label = text;
    try {
      run_now(own, [&] { reduce(own); });
      ++tickets_done_;
    } catch (const std::exception& error) {
      transport_->fail(Failure(Fault::kOther, error.what()));  // Unless it has failed already.
    }
  });
}

void Group::finish(uint64_t ticket) {
  const Blocking blocking(*this, "the end of an all-reduce");
  started_.wait(ticket);
  if (ticket > tickets_done_) throw *transport_->failure();
}

void Group::leave() {
  transport_->leave();
  started_.wait_for_all();
}

void Group::update(Collective& collective, size_t extras, std::vector<Task> tasks, UpdateMemory& memory) {
  run(collective, [&] {
    const DefaultRounding rounding;
    reduce(collective, extras);
    memory.on_agreed();
    divide(std::move(tasks), memory);
  });
}

void Group::all_to_all(Collective& collective, const std::vector<int64_t>& counts, const Allocate& allocate) {
  run(collective, [&] { exchange(collective, counts, allocate); });
}

void Group::broadcast(Collective& collective) {
  run(collective, [&] {
    if (collective.root < 0 || collective.root >= size()) {
      throw Failure(Fault::kOther, "there is no worker " + std::to_string(collective.root) + " to broadcast from");
    }
    const Pack pack = pack_of(collective);
    const bool is_root = transport_->rank() == collective.root;
    for_each_chunk(pack.bytes(), chunk_bytes_, [&](uint64_t chunk, uint64_t length) {
      step([&](char* outbox) { send(collective, pack, chunk, is_root ? length : 0, outbox); },
           [&](int from, int) { return Span{0, from == collective.root ? length : 0}; });
      if (is_root) {
        keep(collective, pack, chunk, length);
      } else {
        receive(collective, pack, chunk, length, transport_->inbox(collective.root));
      }
    });
  });
}

// Returns all[i * workers + rank]. Every worker gives equally many.
std::vector<int64_t> Group::gather_numbers(const std::vector<int64_t>& mine) {
  const size_t workers = static_cast<size_t>(size());
  std::vector<int64_t> all(mine.size() * workers);
  for_each_chunk(mine.size(), chunk_bytes_ / sizeof(int64_t), [&](uint64_t first, uint64_t count) {
    step([&](char* outbox) { std::copy_n(mine.data() + first, count, reinterpret_cast<int64_t*>(outbox)); },
         from_all(count * sizeof(int64_t)));
    for (int rank = 0; rank < size(); ++rank) {
      const int64_t* theirs =
          rank == transport_->rank() ? mine.data() + first : reinterpret_cast<const int64_t*>(transport_->inbox(rank));
      for (uint64_t i = 0; i < count; ++i) all[(first + i) * workers + rank] = theirs[i];
    }
  });
  return all;
}

// gather_numbers() for counts of rows, equally many for each tensor. They are going to be sizes and offsets.
std::vector<int64_t> Group::gather_row_counts(const Collective& collective, const std::vector<int64_t>& mine) {
  const std::vector<int64_t> all = gather_numbers(mine);
  uint64_t total = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    const Tensor& tensor = collective.tensors[i / (all.size() / collective.tensors.size())];
    // An empty dimension counts as 1, since TensorFlow aborts on a shape whose leading dimensions overflow.
    uint64_t bytes = static_cast<uint64_t>(all[i]);
    bool overflows = __builtin_mul_overflow(bytes, tensor.dtype.bytes, &bytes);
    for (size_t d = 1; d < tensor.dims.size(); ++d) {
      overflows |= __builtin_mul_overflow(bytes, std::max<int64_t>(1, tensor.dims[d]), &bytes);
    }
    if (all[i] < 0 || overflows || bytes > kMaxGatheredBytes - total) {
      throw malformed(transport_->names()[i % transport_->names().size()], "a count of " + std::to_string(all[i]) + " rows");
    }
    total += bytes;
  }
  return all;
}

void Group::gather_rows(Collective& collective, const std::vector<int64_t>& rows) {
  const size_t workers = static_cast<size_t>(size());
  std::vector<Pack> packs(workers);
  std::vector<char*> targets;  // Where each worker's rows go, indexed like `rows`.
  for (const Tensor& tensor : collective.tensors) {
    char* target = tensor.out;
    for (Pack& pack : packs) {
      const uint64_t bytes = static_cast<uint64_t>(rows[targets.size()]) * tensor.bytes(1);
      pack.add(bytes);
      targets.push_back(target);
      target += bytes;
    }
  }
  uint64_t longest = 0;
  for (const Pack& pack : packs) longest = std::max(longest, pack.bytes());

  for_each_chunk(longest, chunk_bytes_, [&](uint64_t chunk, uint64_t length) {
    step([&](char* outbox) { send(collective, packs[transport_->rank()], chunk, length, outbox); },
         [&](int from, int) { return Span{0, std::clamp(packs[from].bytes(), chunk, chunk + length) - chunk}; });
    for (int rank = 0; rank < size(); ++rank) {
      packs[rank].for_each_piece(chunk, length, [&](const Piece& piece) {
        const char* from = rank == transport_->rank() ? collective.tensors[piece.tensor].in + piece.in_tensor
                                                   : transport_->inbox(rank) + piece.in_range;
        std::memcpy(targets[piece.tensor * workers + rank] + piece.in_tensor, from, piece.bytes);
      });
    }
  });
}

bool Group::all_gather(Collective& collective, const Allocate& allocate) {
  return run(collective, [&] {
    std::vector<int64_t> mine;
    for (const Tensor& tensor : collective.tensors) {
      if (tensor.dims.empty()) throw Failure(Fault::kOther, "a scalar has no rows to gather");
      mine.push_back(tensor.dims[0]);
    }
    const std::vector<int64_t> rows = gather_row_counts(collective, mine);
    allocate(rows);
    gather_rows(collective, rows);
  });
}

}  // namespace crossdev
