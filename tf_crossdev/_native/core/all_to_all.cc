// The all-to-all, in which each worker sends different rows to each of the others.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "group.h"

namespace crossdev {

// An outbox has a section for each receiver.
void Group::exchange(Collective& collective, const std::vector<int64_t>& counts, const Allocate& allocate) {
  const size_t workers = static_cast<size_t>(size()), own = static_cast<size_t>(transport_->rank()), tensors = collective.tensors.size();
  if (counts.size() != tensors * workers) throw Failure(Fault::kOther, "an all-to-all needs a count for each tensor and worker");
  for (size_t i = 0; i < tensors; ++i) {
    const auto first = counts.begin() + static_cast<ptrdiff_t>(i * workers), last = first + size();
    const std::vector<int64_t>& dims = collective.tensors[i].dims;
    if (dims.empty() || *std::min_element(first, last) < 0 || *std::max_element(first, last) > dims[0] ||
        std::accumulate(first, last, uint64_t{0}) != static_cast<uint64_t>(dims[0])) {
      throw Failure(Fault::kOther, "the counts of an all-to-all do not add up to the rows of its tensors");
    }
  }
  const std::vector<int64_t> all = gather_row_counts(collective, counts);
  auto rows = [&](size_t tensor, size_t from, size_t to) { return all[(tensor * workers + to) * workers + from]; };
  auto bytes = [&](size_t tensor, size_t from, size_t to) {
    return static_cast<uint64_t>(rows(tensor, from, to)) * collective.tensors[tensor].bytes(1);
  };
  auto pack_for = [&](size_t from, size_t to) {
    Pack pack;
    for (size_t i = 0; i < tensors; ++i) pack.add(bytes(i, from, to));
    return pack;
  };

  std::vector<int64_t> coming;
  for (size_t i = 0; i < tensors * workers; ++i) coming.push_back(rows(i / workers, i % workers, own));
  allocate(coming);
  std::vector<const char*> sources;  // Both are indexed like `counts`.
  std::vector<char*> targets;
  for (size_t i = 0; i < tensors; ++i) {
    for (size_t rank = 0; rank < workers; ++rank) {
      sources.push_back(rank ? sources.back() + bytes(i, own, rank - 1) : collective.tensors[i].in);
      targets.push_back(rank ? targets.back() + bytes(i, rank - 1, own) : collective.tensors[i].out);
    }
    if (bytes(i, own, own)) std::memcpy(targets[i * workers + own], sources[i * workers + own], bytes(i, own, own));
  }
  std::vector<Pack> outgoing(workers), incoming(workers);
  uint64_t longest = 0;
  for (size_t from = 0; from < workers; ++from) {
    for (size_t to = 0; to < workers; ++to) {
      if (from == to) continue;
      const Pack pack = pack_for(from, to);
      longest = std::max(longest, pack.bytes());
      if (from == own) outgoing[to] = pack;
      if (to == own) incoming[from] = pack;
    }
  }

  const uint64_t section = std::max(kAlignment, chunk_bytes_ / workers / kAlignment * kAlignment);
  for (uint64_t chunk = 0; chunk < longest; chunk += section) {
    char* outbox = transport_->outbox();
    for (size_t to = 0; to < workers; ++to) {
      outgoing[to].for_each_piece(chunk, section, [&](const Piece& piece) {
        std::memcpy(outbox + to * section + piece.in_range, sources[piece.tensor * workers + to] + piece.in_tensor, piece.bytes);
        bytes_sent_ += piece.bytes;
      });
    }
    transport_->step([&](int from, int to) {
      const Pack& pack = static_cast<size_t>(from) == own ? outgoing[to] : incoming[from];
      return Span{static_cast<uint64_t>(to) * section, std::clamp(pack.bytes(), chunk, chunk + section) - chunk};
    }, nullptr);
    ++steps_;
    for (size_t from = 0; from < workers; ++from) {
      incoming[from].for_each_piece(chunk, section, [&](const Piece& piece) {
        const char* inbox = transport_->inbox(static_cast<int>(from)) + own * section;
        std::memcpy(targets[piece.tensor * workers + from] + piece.in_tensor, inbox + piece.in_range, piece.bytes);
      });
    }
  }
}

}  // namespace crossdev
