// One worker's mapping of the memory that a host's workers share.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace crossdev {

// A descriptor of an anonymous file of zeros, which can only grow. Some builds of Python, such as
// conda's, lack os.memfd_create, and so does an old C library.
inline int new_memory_file(uint64_t bytes) {
  // The kernel's numbers, for which such a library has no names.
  constexpr int kCloseOnExec = 1, kAllowSealing = 2, kAddSeals = 1033, kSealSeals = 1, kSealShrinking = 2;
  const int fd = static_cast<int>(syscall(__NR_memfd_create, "tf_crossdev", kCloseOnExec | kAllowSealing));
  if (fd >= 0 && fchmod(fd, 0600) == 0 && ftruncate(fd, static_cast<off_t>(bytes)) == 0 &&
      fcntl(fd, kAddSeals, kSealShrinking | kSealSeals) == 0) {
    return fd;
  }
  const int error = errno;
  if (fd >= 0) close(fd);
  throw std::system_error(error, std::generic_category(), "cannot make shared memory");
}

// Each worker locks the byte of the file that has its rank. The kernel drops a POSIX record lock
// when its process dies, and a forked data loader does not inherit it, so the lock is there
// exactly as long as the worker is. Closing any descriptor of the file drops it too, so `fd`,
// which this object takes over, must be the process's only one.
class Segment {
 public:
  Segment(int fd, uint64_t bytes, int rank) : fd_(fd), bytes_(bytes) {
    // Touching a page beyond the file's end would end the process.
    struct stat file = {};
    if (fstat(fd, &file) != 0 || static_cast<uint64_t>(file.st_size) < bytes) {
      close(fd);
      throw std::runtime_error("the host's shared memory is too small");
    }
    struct flock lock = byte(rank);
    if (fcntl(fd, F_SETLK, &lock) == 0) {
      memory_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    }
    if (memory_ == MAP_FAILED) {
      const int error = errno;
      close(fd);
      throw std::system_error(error, std::generic_category(), "cannot attach to shared memory");
    }
    madvise(memory_, bytes, MADV_DONTFORK);
  }

  ~Segment() {
    munmap(memory_, bytes_);
    close(fd_);
  }

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  char* memory() const { return static_cast<char*>(memory_); }

  int fd() const { return fd_; }

  bool alive(int rank) const {
    struct flock lock = byte(rank);
    return fcntl(fd_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

 private:
  static struct flock byte(int rank) {
    struct flock lock = {};
    lock.l_type = F_WRLCK;
    lock.l_whence = SEEK_SET;
    lock.l_start = rank;
    lock.l_len = 1;
    return lock;
  }

  const int fd_;
  const uint64_t bytes_;
  void* memory_ = MAP_FAILED;
};

}  // namespace crossdev
