#include "region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "../binding/call.h"

namespace crossdev {
namespace {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers and kernels lack.

void* checked(void* memory) {
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map a variable");
  return memory;
}

std::shared_ptr<char> owned(void* memory, uint64_t bytes) {
  return {static_cast<char*>(checked(memory)), [bytes](char* data) { munmap(data, bytes); }};
}

void* untouched(uint64_t bytes) { return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

// Takes the ids of regions, then the values of their variables. Gives a tensor on each region.
void compute_views(Call& call) {
  const Tensor ids = call.input(0);
  for (int i = 0; i < ids.dims.at(0); ++i) {
    int type = 0;
    const Tensor value = call.input(i + 1, &type);
    const std::shared_ptr<Region> region = find_region(reinterpret_cast<const int64_t*>(ids.in)[i]);
    if (value.bytes() != region->bytes()) throw std::runtime_error("a variable has changed its shape");
    const bool is_first = !std::exchange(region->was_lent, true);  // Later buffers may be needed again.
    region->private_value = value.in == region->data() ? nullptr : call.keep(i + 1, is_first);
    call.lend(i, type, value.dims, region->data(), region->lend());
  }
}

// Takes the id of a region, a first row, and rows. Copies those into the region, and gives its id.
void compute_stage(Call& call) {
  const int64_t id = *reinterpret_cast<const int64_t*>(call.input(0).in);
  const Tensor rows = call.input(2);
  const uint64_t begin = *reinterpret_cast<const uint64_t*>(call.input(1).in) * rows.bytes(1);
  const std::shared_ptr<Region> region = find_region(id);
  if (begin > region->bytes() || rows.bytes() > region->bytes() - begin) {
    throw std::runtime_error("a gradient does not have the shape of its variable");
  }
  std::memcpy(region->data() + begin, rows.in, rows.bytes());
  *reinterpret_cast<int64_t*>(call.allocate(0, tf::kInt64, {})) = id;
}

// Zeros in the shape of the input, which take no memory.
void compute_zeros(Call& call) {
  int type = 0;
  const Tensor like = call.input(0, &type);
  const std::shared_ptr<char> zeros = owned(untouched(like.bytes()), like.bytes());
  call.lend(0, type, like.dims, zeros.get(), zeros);
}

}  // namespace

uint64_t Region::bytes_in_file(uint64_t bytes) {
  const uint64_t page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  return (bytes + 2 * sizeof(std::atomic<int>) + page - 1) / page * page;
}

Region::Region(int fd, uint64_t offset, uint64_t bytes, int workers)
    : offset_(offset), bytes_(bytes), mapped_(bytes_in_file(bytes)), workers_(workers), process_(getpid()) {
  // Unlike ftruncate, this never shortens the file that a quicker worker has extended further.
  const bool has_room = fallocate(fd, 0, static_cast<off_t>(offset + mapped_ - 1), 1) == 0;
  const auto start = static_cast<off_t>(offset);
  mapping_ = owned(has_room ? mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, start) : MAP_FAILED, mapped_);
}

Region::~Region() {
  auto& released = reinterpret_cast<std::atomic<int>*>(data() + mapped_)[-1];
  if (getpid() == process_ && ++released == workers_) madvise(data(), mapped_, MADV_REMOVE);
}

std::shared_ptr<void> Region::lend() {
  return std::make_shared<std::pair<std::shared_ptr<Region>, std::shared_ptr<char>>>(shared_from_this(), mapping_);
}

void Region::make_copy() {
  if (!copy_) copy_ = checked(untouched(mapped_));
  madvise(copy_, mapped_, kPopulateWrite);
  std::memcpy(copy_, data(), bytes_);
}

// The copy takes the old mapping's place in one step, so a thread that reads there notices nothing.
void Region::use_copy() {
  checked(mremap(std::exchange(copy_, nullptr), mapped_, mapped_, MREMAP_MAYMOVE | MREMAP_FIXED, data()));
}

void Region::detach() {
  std::shared_ptr<char> again = owned(mremap(data(), 0, mapped_, MREMAP_MAYMOVE), mapped_);
  make_copy();
  use_copy();
  mapping_ = std::move(again);
  populate();
}

void Region::populate() const { madvise(data(), mapped_, kPopulateWrite); }

void register_region_kernels(const std::string& prefix) {
  register_op({prefix + "Views", {"regions: int64", "values: T"}, {"views: T"}, {"T: list(type)"},
               true, guarded<compute_views>});
  register_op({prefix + "Stage", {"region: int64", "begin: int64", "rows: T", "order: resource"}, {"staged: int64"},
               {"T: type"}, true, guarded<compute_stage>});
  register_op({prefix + "Zeros", {"like: T"}, {"zeros: T"}, {"T: type"}, true, guarded<compute_zeros>});
}

}  // namespace crossdev
