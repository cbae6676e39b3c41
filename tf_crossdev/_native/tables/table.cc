#include "table.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace crossdev {

constexpr uint64_t kBlockBytes = 256 << 10, kBlocksPerSlab = 128;

Column::Column(std::string blank)
    : blank_(std::move(blank)), rows_per_block_(std::max<uint64_t>(1, kBlockBytes / std::max<uint64_t>(1, row_bytes()))) {}

const char* Column::read(uint32_t place) const {
  const uint64_t block = place / rows_per_block_;
  if (block >= blocks_.size() || !blocks_[block]) return blank_.data();
  return blocks_[block] + place % rows_per_block_ * row_bytes();
}

void Column::write(uint32_t place, const char* row) {
  const uint64_t block = place / rows_per_block_;
  if (block >= blocks_.size()) blocks_.resize(block + 1);
  if (!blocks_[block]) {
    const uint64_t slab = block / kBlocksPerSlab, block_bytes = rows_per_block_ * row_bytes();
    const uint64_t bytes = std::max<uint64_t>(1, kBlocksPerSlab * block_bytes);
    if (slab >= slabs_.size()) slabs_.resize(slab + 1);
    // The first slab has small pages, so that a small table stays small.
    if (!slabs_[slab]) slabs_[slab] = {static_cast<char*>(map_pages(bytes, slab > 0)), Unmap{bytes}};
    blocks_[block] = slabs_[slab].get() + block % kBlocksPerSlab * block_bytes;
    for (uint64_t i = 0; i < rows_per_block_; ++i) blank_.copy(blocks_[block] + i * row_bytes(), row_bytes());
  }
  std::memcpy(blocks_[block] + place % rows_per_block_ * row_bytes(), row, row_bytes());
}

void Column::clear() {
  blocks_.clear();
  slabs_.clear();
}

int64_t Table::find(int64_t id) const {
  const auto found = places_.find(id);
  return found == places_.end() ? int64_t{-1} : int64_t{found->first.number};
}

uint32_t Table::find_or_add(int64_t id) {
  if (const int64_t place = find(id); place >= 0) return static_cast<uint32_t>(place);
  if (ids_.size() == UINT32_MAX) throw std::length_error("a worker can hold at most 2^32 - 1 rows of a table");
  const Place place{static_cast<uint32_t>(ids_.size())};
  ids_.push_back(id);
  places_.emplace(place, '\0');
  return place.number;
}

void Table::clear_column(int64_t number) {
  if (columns.size() == 1) clear();
  columns.at(number).clear();
}

void Table::clear() {
  places_.clear();
  ids_.clear();
  for (auto& [number, column] : columns) column.clear();
}

}  // namespace crossdev
