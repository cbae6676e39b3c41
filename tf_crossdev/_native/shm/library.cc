// The shm engine's entry points.
#include "../binding/library.h"

#include "lockstep.h"
#include "segment.h"

namespace crossdev {

const char* const kOpPrefix = "CrossDevShm";

CROSSDEV_EXPORT int64_t crossdev_memory_bytes(int workers) {
  return static_cast<int64_t>(Lockstep::memory_bytes(workers));
}

// Takes over `fd`.
CROSSDEV_EXPORT const char* crossdev_open_shm(int rank, int workers, const char** names, int64_t* id,
                                              int fd) {
  return error_of([&] {
    auto segment = std::make_shared<Segment>(fd, Lockstep::memory_bytes(workers), rank);
    auto alive = [segment](int peer) { return segment->alive(peer); };
    *id = add_group(std::make_unique<Lockstep>(segment->memory(), rank, strings(names, workers), alive));
  });
}

}  // namespace crossdev
