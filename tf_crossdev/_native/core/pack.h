// A pack is several tensors laid end to end; a chunk is the range of it that is in flight.
// The pack is never materialised: this class only does its offset arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace crossdev {

// Tensors start, and chunks are cut, at multiples of this, so no number is ever cut in two.
constexpr uint64_t kAlignment = 64;

constexpr uint64_t align_up(uint64_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// The part of one tensor that lies in a range of the pack. All in bytes.
struct Piece {
  size_t tensor;
  uint64_t in_tensor;
  uint64_t in_range;
  uint64_t bytes;
};

class Pack {
 public:
  void add(uint64_t bytes) {
    starts_.push_back(align_up(this->bytes()));
    ends_.push_back(starts_.back() + bytes);
  }

  uint64_t bytes() const { return ends_.empty() ? 0 : ends_.back(); }

  // Calls visit(Piece) for what lies in [begin, begin + length).
  template <typename Visit>
  void for_each_piece(uint64_t begin, uint64_t length, Visit visit) const {
    const uint64_t end = begin + length;
    size_t i = static_cast<size_t>(std::upper_bound(ends_.begin(), ends_.end(), begin) - ends_.begin());
    for (; i < starts_.size() && starts_[i] < end; ++i) {
      const uint64_t from = std::max(begin, starts_[i]);
      const uint64_t to = std::min(end, ends_[i]);
      if (from < to) visit(Piece{i, from - starts_[i], from - begin, to - from});
    }
  }

 private:
  std::vector<uint64_t> starts_;
  std::vector<uint64_t> ends_;
};

}  // namespace crossdev
