// The memory of a weight or of one of an optimizer's slots, which all the workers of a host map.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace crossdev {

class Group;

// A range of the group's file. It starts as zeros, costs memory only where it is touched, and
// outlives the group. The last worker to let go of it gives its memory back.
//
// It is lent to TensorFlow as tensors that do not own their memory. TensorFlow never writes to
// such a tensor: a variable that holds one gets a private buffer when it is assigned to.
class Region : public std::enable_shared_from_this<Region> {
 public:
  static uint64_t bytes_in_file(uint64_t bytes);

  Region(int fd, uint64_t offset, uint64_t bytes, int workers);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  uint64_t offset() const { return offset_; }
  char* data() const { return mapping_.get(); }
  uint64_t bytes() const { return bytes_; }

  // The memory at data() stays valid for as long as the result lives.
  std::shared_ptr<void> lend();
  long borrowers() const { return mapping_.use_count() - 1; }
  // Leaves the borrowers a private copy at their address, and moves data() to another.
  void detach();
  // Makes a private copy, and then puts that at data() for good.
  void make_copy();
  void use_copy();
  // Maps all its pages at once, which is much faster than a fault for each.
  void populate() const;

  // Between the ops Views and Update: its variable's value, unless that lies in the region.
  std::shared_ptr<const char> private_value;
  bool was_lent = false;

 private:
  const uint64_t offset_, bytes_, mapped_;
  const int workers_, process_;
  std::shared_ptr<char> mapping_;
  void* copy_ = nullptr;
};

std::shared_ptr<Region> find_region(int64_t id);  // Throws if it is gone.
// The group's region for the length of one update. All its workers ask for the same sizes in turn.
std::shared_ptr<Region> scratch_of(Group& group, uint64_t bytes);

void register_region_kernels(const std::string& prefix);

}  // namespace crossdev
