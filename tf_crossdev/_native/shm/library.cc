// The shm engine's entry points.
#include "../binding/library.h"

#include <cstring>
#include <map>
#include <mutex>

#include "transport.h"
#include "region.h"
#include "segment.h"

namespace crossdev {
namespace {

class SegmentTransport : public ShmTransport {
 public:
  SegmentTransport(std::shared_ptr<Segment> segment, int rank, std::vector<std::string> names, const int* job_ranks)
      : ShmTransport(segment->memory(), rank, names, [segment](int peer) { return segment->alive(peer); },
                     {job_ranks, job_ranks + names.size()}),
        fd_(segment->fd()),
        end_(Region::bytes_in_file(memory_bytes(size()))) {}

  std::shared_ptr<Region> new_region(uint64_t bytes) {
    return std::make_shared<Region>(fd_, end_.fetch_add(Region::bytes_in_file(bytes)), bytes, size());
  }

  std::shared_ptr<Region> scratch;

 private:
  const int fd_;
  std::atomic<uint64_t> end_;  // Of the regions in the file. Workers that make the same ones agree on it.
};

struct Regions {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<Region>> by_id;
  int64_t last_id = 0;
};

Regions& regions = *new Regions;  // Never destroyed: a collective may be running at the exit.

}  // namespace

const char* const kOpPrefix = "CrossDevShm";

std::shared_ptr<Region> find_region(int64_t id) {
  std::lock_guard<std::mutex> lock(regions.mutex);
  return regions.by_id.at(id);
}

std::shared_ptr<Region> scratch_of(Group& group, uint64_t bytes) {
  auto& transport = dynamic_cast<SegmentTransport&>(group.transport());
  if (!transport.scratch || transport.scratch->bytes() < bytes) transport.scratch = transport.new_region(bytes + bytes / 8);
  return transport.scratch;
}

CROSSDEV_EXPORT int64_t crossdev_memory_bytes(int workers) {
  return static_cast<int64_t>(ShmTransport::memory_bytes(workers));
}

// The file that a host's first worker makes and hands to the others.
CROSSDEV_EXPORT const char* crossdev_new_memory(int workers, int* fd) {
  return error_of([&] { *fd = new_memory_file(ShmTransport::memory_bytes(workers)); });
}

// Takes over `fd`.
CROSSDEV_EXPORT const char* crossdev_open_shm(int rank, int workers, const char** names, int64_t* id,
                                              int fd, const int* job_ranks, bool has_own_core) {
  return error_of([&] {
    auto segment = std::make_shared<Segment>(fd, ShmTransport::memory_bytes(workers), rank);
    auto transport = std::make_unique<SegmentTransport>(segment, rank, strings(names, workers), job_ranks);
    transport->has_own_core = has_own_core;
    *id = add_group(std::move(transport));
  });
}

// The region takes the place of the one with this `id`. For 0 it gets a new id.
CROSSDEV_EXPORT const char* crossdev_new_region(int64_t group_id, uint64_t bytes, int64_t* id) {
  return error_of([&] {
    const auto region = dynamic_cast<SegmentTransport&>(find_group(group_id)->transport()).new_region(bytes);
    std::lock_guard<std::mutex> lock(regions.mutex);
    if (!*id) *id = ++regions.last_id;
    regions.by_id[*id] = region;
  });
}

CROSSDEV_EXPORT bool crossdev_region_equals(int64_t id, const char* data, uint64_t bytes) {
  const std::shared_ptr<Region> region = find_region(id);
  return bytes == region->bytes() && (data == region->data() || std::memcmp(data, region->data(), bytes) == 0);
}

CROSSDEV_EXPORT void crossdev_release_region(int64_t id) {
  std::lock_guard<std::mutex> lock(regions.mutex);
  regions.by_id.erase(id);
}

}  // namespace crossdev
