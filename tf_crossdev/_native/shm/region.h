// Memory for one of an optimizer's slots, which all the workers of a host map.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <memory>
#include <system_error>

namespace crossdev {

// A range of the group's file. It starts as zeros, costs memory only where it is touched, and
// outlives the group. The last worker to let go of it gives its memory back.
class Region {
 public:
  static uint64_t bytes_in_file(uint64_t bytes) {
    const uint64_t page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
    return (bytes + 2 * sizeof(std::atomic<int>) + page - 1) / page * page;
  }

  Region(int fd, uint64_t offset, uint64_t bytes, int workers)
      : bytes_(bytes), mapped_(bytes_in_file(bytes)), workers_(workers) {
    // Unlike ftruncate, this never shortens the file that a quicker worker has extended further.
    if (fallocate(fd, 0, static_cast<off_t>(offset + mapped_ - 1), 1) == 0) {
      memory_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, static_cast<off_t>(offset));
    }
    if (memory_ == MAP_FAILED) {
      throw std::system_error(errno, std::generic_category(), "cannot share an optimizer's state");
    }
  }

  ~Region() {
    auto& released = reinterpret_cast<std::atomic<int>*>(data() + mapped_)[-1];
    if (getpid() == process_ && ++released == workers_) madvise(memory_, mapped_, MADV_REMOVE);
    munmap(memory_, mapped_);
  }

  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  char* data() const { return static_cast<char*>(memory_); }
  uint64_t bytes() const { return bytes_; }

  // Some graph of this worker's uses the slot's own variable, so that must stay whole.
  std::atomic<bool> pinned{false};

 private:
  const uint64_t bytes_, mapped_;
  const int workers_;
  const pid_t process_ = getpid();
  void* memory_ = MAP_FAILED;
};

std::shared_ptr<Region> find_region(int64_t id);  // Throws if it is gone.

}  // namespace crossdev
