// Rows by id. A row has a place, which is the same in each of the table's columns.
#pragma once

#include <tsl/robin_map.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pages.h"

namespace crossdev {

// SplitMix64's finalizer. Saved tables depend on it, and on the two functions below.
constexpr uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
  return x ^ x >> 31;
}

// Worker r of n owns the r-th n-th of the hashes, so a shard overlaps few of those of another n.
constexpr uint64_t owner_of(int64_t id, uint64_t workers) {
  return (mixed(static_cast<uint64_t>(id) + 0x9e3779b97f4a7c15ULL) >> 32) * workers >> 32;
}

// From which row of a sample an id takes the first value of one element.
constexpr uint64_t sampled_row(int64_t id, uint64_t element, uint64_t rows) {
  return (mixed(mixed(static_cast<uint64_t>(id)) + (element + 1) * 0x9e3779b97f4a7c15ULL) >> 32) * rows >> 32;
}

// Grows block by block, so it never needs twice its memory. The blocks lie in larger slabs.
class Column {
 public:
  explicit Column(std::string blank);  // What a row holds until it is written.

  uint64_t row_bytes() const { return blank_.size(); }
  const char* read(uint32_t place) const;
  void write(uint32_t place, const char* row);
  void clear();

 private:
  const std::string blank_;
  const uint64_t rows_per_block_;
  std::vector<char*> blocks_;
  std::vector<std::unique_ptr<char, Unmap>> slabs_;
};

using Ids = std::vector<int64_t, InPages<int64_t>>;

class Table {
 public:
  Table() { places_.max_load_factor(0.8f); }
  Table(const Table&) = delete;

  const Ids& ids() const { return ids_; }  // By place.
  int64_t find(int64_t id) const;          // The place, or -1.
  uint32_t find_or_add(int64_t id);
  void clear_column(int64_t number);  // The rows stay in the others, if there are others.
  void clear();

  std::map<int64_t, Column> columns;

 private:
  // The map's keys are places, which it hashes and compares by their ids. So a bucket has 8 bytes.
  struct [[gnu::packed]] Place {
    uint32_t number;
  };
  struct ById {
    using is_transparent = void;
    const Ids* ids;

    int64_t id(int64_t own) const { return own; }
    int64_t id(Place place) const { return (*ids)[place.number]; }
  };
  struct Hash : ById {
    template <typename Key>
    size_t operator()(Key key) const { return mixed(static_cast<uint64_t>(id(key))); }
  };
  struct Equal : ById {
    template <typename A, typename B>
    bool operator()(A a, B b) const { return id(a) == id(b); }
  };

  Ids ids_;
  tsl::robin_map<Place, char, Hash, Equal, InPages<std::pair<Place, char>>> places_{0, Hash{{&ids_}}, Equal{{&ids_}}};
};

}  // namespace crossdev
