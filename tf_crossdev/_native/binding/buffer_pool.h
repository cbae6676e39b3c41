// Recycles large output buffers: faulting in fresh pages can cost more than the reduction.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <list>
#include <mutex>
#include <stdexcept>
#include <string>

namespace crossdev {

class BufferPool {
 public:
  static constexpr size_t kSmallest = 128 << 10;  // From here on malloc asks the kernel.
  static constexpr size_t kMaxIdle = 256 << 20;

  // Never destroyed, because tensors may outlive this library's static objects.
  static BufferPool& instance() {
    static BufferPool* pool = new BufferPool;
    return *pool;
  }

  void* take(size_t bytes) {
    const size_t size = size_class(bytes);
    {
      std::lock_guard<std::mutex> lock(mutex_);
      for (auto buffer = idle_.begin(); buffer != idle_.end(); ++buffer) {
        if (buffer->size != size) continue;
        void* data = buffer->data;
        idle_.erase(buffer);
        idle_bytes_ -= size;
        return data;
      }
    }
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::runtime_error("there is no memory for a result of " + std::to_string(bytes) + " bytes");
    madvise(data, size, MADV_HUGEPAGE);
    return data;
  }

  void give_back(void* data, size_t bytes) {
    const size_t size = size_class(bytes);
    if (size > kMaxIdle) {
      munmap(data, size);
      return;
    }
    std::lock_guard<std::mutex> lock(mutex_);
    idle_.push_front({data, size});
    idle_bytes_ += size;
    trim(kMaxIdle);
  }

  void clear() {
    std::lock_guard<std::mutex> lock(mutex_);
    trim(0);
  }

 private:
  struct Buffer {
    void* data;
    size_t size;
  };

  // At most an eighth too large, so that gathers of varying length find a buffer too.
  static size_t size_class(size_t bytes) {
    size_t grain = 4096;
    while (grain * 16 <= bytes) grain *= 2;
    return (bytes + grain - 1) / grain * grain;
  }

  void trim(size_t limit) {
    for (; idle_bytes_ > limit; idle_.pop_back()) {
      munmap(idle_.back().data, idle_.back().size);
      idle_bytes_ -= idle_.back().size;
    }
  }

  std::mutex mutex_;
  std::list<Buffer> idle_;  // Most recently used first.
  size_t idle_bytes_ = 0;
};

}  // namespace crossdev
