// The part of an all-reduce in which each worker sums only the rows that it needs.
#include <algorithm>
#include <cstring>

#include "group.h"
#include "sum.h"

namespace crossdev {

// An outbox has a section for each of the other workers.
void Group::reduce_scatter(const Collective& collective) {
  const int own = transport_->rank();
  std::vector<Pack> packs(parts_.size());  // Of each worker's rows.
  for (const Tensor& tensor : collective.tensors) {
    const std::vector<int64_t>& bounds = tensor.bounds;
    if (!bounds.empty() && (bounds.size() != packs.size() + 1 || tensor.dims.empty() || bounds[0] != 0 ||
                            bounds.back() != tensor.dims[0] || !std::is_sorted(bounds.begin(), bounds.end()))) {
      throw Failure(Fault::kOther, "the bounds of a reduce-scatter do not fit the rows of its tensor");
    }
    for (size_t rank = 0; rank < packs.size(); ++rank) {
      packs[rank].add(bounds.empty() ? 0 : static_cast<uint64_t>(bounds[rank + 1] - bounds[rank]) * tensor.bytes(1));
    }
  }
  uint64_t longest = 0;
  for (const Pack& pack : packs) longest = std::max(longest, pack.bytes());

  const uint64_t others = static_cast<uint64_t>(std::max(1, size() - 1));
  const uint64_t section = std::max(kAlignment, chunk_bytes_ / others / kAlignment * kAlignment);
  auto section_for = [&](int from, int to) { return static_cast<uint64_t>(to - (to > from)) * section; };
  auto offset_of = [&](const Piece& piece, int rank) {
    const Tensor& tensor = collective.tensors[piece.tensor];
    return static_cast<uint64_t>(tensor.bounds[rank]) * tensor.bytes(1) + piece.in_tensor;
  };

  for (uint64_t chunk = 0; chunk < longest; chunk += section) {
    char* outbox = transport_->outbox();
    for (int to = 0; to < size(); ++to) {
      if (to == own) continue;
      packs[to].for_each_piece(chunk, section, [&](const Piece& piece) {
        const char* rows = collective.tensors[piece.tensor].in + offset_of(piece, to);
        std::memcpy(outbox + section_for(own, to) + piece.in_range, rows, piece.bytes);
        bytes_sent_ += piece.bytes;
      });
    }
    transport_->step([&](int from, int to) {
      return Span{section_for(from, to), std::clamp(packs[to].bytes(), chunk, chunk + section) - chunk};
    }, nullptr);
    ++steps_;
    packs[own].for_each_piece(chunk, section, [&](const Piece& piece) {
      const Tensor& tensor = collective.tensors[piece.tensor];
      const uint64_t offset = offset_of(piece, own);
      for (int from = 0; from < size(); ++from) {
        parts_[from] = from == own ? tensor.in + offset : transport_->inbox(from) + section_for(from, own) + piece.in_range;
      }
      sum(tensor.dtype.number, parts_.data(), size(), piece.bytes, collective.divisor, tensor.out + offset, false);
    });
  }
}

}  // namespace crossdev
