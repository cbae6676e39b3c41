// Memory in huge pages. A table is read at random, so with small pages most of a lookup's time
// goes to translating addresses.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace crossdev {

constexpr size_t kHugePage = 2 << 20;

// Pages that are never touched cost nothing, unless they are huge.
inline void* map_pages(size_t bytes, bool huge) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  if (huge) madvise(pages, bytes, MADV_HUGEPAGE);  // Only advice: without it, all works as well.
  return pages;
}

struct Unmap {
  size_t bytes = 0;
  void operator()(void* pages) const { munmap(pages, bytes); }
};

template <typename T>
struct InPages {
  using value_type = T;
  InPages() = default;
  template <typename Other>
  InPages(const InPages<Other>&) {}

  T* allocate(size_t count) { return static_cast<T*>(map_pages(count * sizeof(T), count * sizeof(T) >= kHugePage)); }
  void deallocate(T* items, size_t count) { munmap(items, count * sizeof(T)); }
  bool operator==(const InPages&) const { return true; }
  bool operator!=(const InPages&) const { return false; }
};

}  // namespace crossdev
