#include "rows.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

namespace crossdev {
namespace {

using Numbered = std::pair<int64_t, int64_t>;  // An index and its number.

// A radix sort. Row indices lie close together, so it needs few passes.
void sort_by_index(std::vector<Numbered>& items) {
  if (items.empty()) return;
  constexpr unsigned kBits = 11;
  const auto [least, most] = std::minmax_element(items.begin(), items.end());
  const uint64_t base = static_cast<uint64_t>(least->first);
  const uint64_t range = static_cast<uint64_t>(most->first) - base;
  std::vector<Numbered> sorted(items.size());
  for (unsigned shift = 0; shift < 64 && range >> shift != 0; shift += kBits) {
    auto digit = [&](const Numbered& item) { return (static_cast<uint64_t>(item.first) - base) >> shift & ((1 << kBits) - 1); };
    std::array<size_t, 1 << kBits> starts{};
    for (const Numbered& item : items) ++starts[digit(item)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), size_t{0});
    for (const Numbered& item : items) sorted[starts[digit(item)]++] = item;
    items.swap(sorted);
  }
}

}  // namespace

std::vector<int64_t> sorted_unique(const int64_t* indices, size_t count, int64_t* positions) {
  // Numbers the indices as they first appear, with a hash table that is at most half full.
  unsigned bits = 1;
  while ((size_t{1} << bits) < 2 * count) ++bits;
  std::vector<int64_t> slots(size_t{1} << bits, -1);
  std::vector<Numbered> found;
  for (size_t i = 0; i < count; ++i) {
    size_t slot = static_cast<uint64_t>(indices[i]) * 0x9e3779b97f4a7c15ULL >> (64 - bits);
    while (slots[slot] >= 0 && found[slots[slot]].first != indices[i]) slot = (slot + 1) & (slots.size() - 1);
    if (slots[slot] < 0) {
      slots[slot] = static_cast<int64_t>(found.size());
      found.emplace_back(indices[i], slots[slot]);
    }
    positions[i] = slots[slot];
  }

  sort_by_index(found);
  std::vector<int64_t> distinct(found.size()), place_of(found.size());
  for (size_t place = 0; place < found.size(); ++place) {
    distinct[place] = found[place].first;
    place_of[found[place].second] = static_cast<int64_t>(place);
  }
  for (size_t i = 0; i < count; ++i) positions[i] = place_of[positions[i]];
  return distinct;
}

}  // namespace crossdev
