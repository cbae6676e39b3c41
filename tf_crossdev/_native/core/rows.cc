#include "rows.h"

#include <algorithm>
#include <utility>

namespace crossdev {

std::vector<int64_t> sorted_unique(const int64_t* indices, size_t count, int64_t* positions) {
  // Numbers the indices as they first appear, with a hash table that is at most half full.
  unsigned bits = 1;
  while ((size_t{1} << bits) < 2 * count) ++bits;
  std::vector<int64_t> slots(size_t{1} << bits, -1);
  std::vector<std::pair<int64_t, int64_t>> found;  // An index and its number.
  for (size_t i = 0; i < count; ++i) {
    size_t slot = static_cast<uint64_t>(indices[i]) * 0x9e3779b97f4a7c15ULL >> (64 - bits);
    while (slots[slot] >= 0 && found[slots[slot]].first != indices[i]) slot = (slot + 1) & (slots.size() - 1);
    if (slots[slot] < 0) {
      slots[slot] = static_cast<int64_t>(found.size());
      found.emplace_back(indices[i], slots[slot]);
    }
    positions[i] = slots[slot];
  }

  // A merge sort, since what workers have gathered is already a few sorted runs.
  std::stable_sort(found.begin(), found.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<int64_t> distinct(found.size()), place_of(found.size());
  for (size_t place = 0; place < found.size(); ++place) {
    distinct[place] = found[place].first;
    place_of[found[place].second] = static_cast<int64_t>(place);
  }
  for (size_t i = 0; i < count; ++i) positions[i] = place_of[positions[i]];
  return distinct;
}

}  // namespace crossdev
