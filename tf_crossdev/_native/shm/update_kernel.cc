// The TensorFlow kernel that updates weights in place: here, or divided among a host's workers.
// compiler/update/fused.py writes its plan.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <utility>

#include "../binding/call.h"
#include "../binding/library.h"
#include "region.h"

namespace crossdev {
namespace {

struct Kernel {
  std::string label;
  std::vector<std::string> names;  // The label's further lines: of the variables, in the order of the plan.
  std::vector<int64_t> plan;
};

// A variable whose value the update keeps in a region.
struct Shared {
  const char* name;
  int handle;
  int view;  // The input that is a tensor on the region, or -1 if the variable keeps a copy.
  std::shared_ptr<Region> region;
  std::shared_ptr<const char> assigned;  // The value of a variable that should have held its region.
  char* copy;                            // The buffer of a variable that keeps a copy.
  const char* changed;                   // One of those two, if it differs from the region.
};

class UpdateCall : UpdateMemory {
 public:
  UpdateCall(const Kernel& kernel, Call& call)
      : kernel_(kernel), call_(call), next_(kernel.plan.data()), label_(kernel.label) {}

  void run(std::shared_ptr<Group>& group) {
    if (const int64_t id = read()) group = find_group(id);
    group_ = group.get();
    const int threads = read_int(), extras = read_int();
    for (int i = 0; i < extras; ++i) {
      int type = 0;
      collective_.tensors.push_back(call_.input(i, &type));
      collective_.tensors[i].out = call_.allocate(i, type, collective_.tensors[i].dims);
    }
    std::vector<Task> tasks(static_cast<size_t>(read()));
    for (Task& task : tasks) read_task(task);
    if (!group) return run_here(tasks, threads);

    uint64_t offsets = 0;
    for (const std::shared_ptr<Region>& region : regions_) offsets += region->offset();
    collective_.label = label_ += "\tshared memory at " + std::to_string(offsets);
    group->update(collective_, static_cast<size_t>(extras), std::move(tasks), *this);
    for (const Shared& one : shared_) {
      if (one.view < 0) std::memcpy(one.copy ? one.copy : call_.variable(one.handle).out, one.region->data(), one.region->bytes());
      if (one.view >= 0 && one.assigned) call_.assign(one.handle, one.view);
    }
  }

 private:
  int64_t read() { return *next_++; }
  int read_int() { return static_cast<int>(read()); }

  template <typename Visit>
  void read_list(Visit visit) {
    for (int64_t count = read(); count > 0; --count) visit();
  }

  static void require(bool holds, const char* otherwise) {
    if (!holds) throw std::runtime_error(otherwise);
  }

  void read_task(Task& task) {
    task.name = kernel_.names.at(variables_).c_str();
    const size_t shared = shared_.size();
    const Tensor weight = read_variable();
    task.shares_weight = shared_.size() > shared;
    task.size = weight.bytes() / sizeof(float);
    task.state.push_back(reinterpret_cast<float*>(weight.out));
    collective_.tensors.push_back({weight.dtype, weight.dims});  // For the workers to compare.
    task.sums = read() != 0;
    task.even_rows = static_cast<uint64_t>(read());
    if ((task.is_shard = read() != 0)) {  // The slots and gradients hold only a slice, so the task is about nothing else.
      const uint64_t begin = static_cast<uint64_t>(read()), length = static_cast<uint64_t>(read());
      require(begin <= task.size && length <= task.size - begin, "a slice is outside of its variable");
      task.state[0] += begin;
      task.size = length;
    }
    const uint64_t bytes = task.is_shard ? task.size * sizeof(float) : weight.bytes();
    read_list([&] {
      const Tensor slot = read_variable();
      require(slot.bytes() == bytes, "a slot does not have the shape of its variable");
      task.state.push_back(reinterpret_cast<float*>(slot.out));
    });

    if (const int input = read_int(); input >= 0) {
      const Tensor indices = call_.input(input);
      task.indices = reinterpret_cast<const int64_t*>(indices.in);
      task.touched = indices.bytes() / sizeof(int64_t);
      task.width = std::max<uint64_t>(1, weight.bytes(1) / sizeof(float));
      const int64_t *first = task.indices, *last = first + task.touched;  // They come from all workers.
      require(!weight.dims.empty() && (first == last || (*first >= 0 && last[-1] < weight.dims[0])),
              "an index of a sparse gradient is outside of its variable");
      require(std::adjacent_find(first, last, std::greater_equal<>()) == last,
              "the indices of a sparse gradient are not ascending");
      if (task.size == 0) task.touched = 0;  // Its rows are empty.
      collective_.tensors.push_back({indices.dtype, indices.dims});
    }
    task.by_rows = read() != 0;
    read_list([&] { task.dense.push_back(task.even_rows ? read_staged(bytes) : read_floats(bytes)); });
    read_list([&] { task.rows.push_back(read_floats(task.touched * weight.bytes(1))); });
    const float* scalars = read_scalars();
    read_list([&] { task.scalars.push_back(scalars[read()]); });
    task.temporaries = read();
    read_list([&] { task.program.push_back({static_cast<Code>(read()), read(), {read(), read(), read()}}); });
    read_list([&] { task.results.push_back(read()); });
  }

  const float* read_floats(uint64_t bytes) {
    const Tensor tensor = call_.input(read_int());
    require(tensor.bytes() == bytes, "a gradient does not have the shape of its variable");
    return reinterpret_cast<const float*>(tensor.in);
  }

  // The input is the id of the region in which each worker has staged its rows.
  const float* read_staged(uint64_t bytes) {
    regions_.push_back(find_region(*reinterpret_cast<const int64_t*>(call_.input(read_int()).in)));
    require(regions_.back()->bytes() == bytes, "a gradient does not have the shape of its variable");
    return reinterpret_cast<const float*>(regions_.back()->data());
  }

  // The first is the learning rate. Each worker updates its part with its own, so they compare it.
  const float* read_scalars() {
    if (const int input = read_int(); input != scalars_input_) {
      scalars_ = reinterpret_cast<const float*>(call_.input(scalars_input_ = input).in);
      char rate[48];
      std::snprintf(rate, sizeof rate, "\tlearning_rate %.9g", static_cast<double>(scalars_[0]));
      label_ += rate;
    }
    return scalars_;
  }

  // Its `out` is where the update writes.
  Tensor read_variable() {
    const char* name = kernel_.names.at(variables_++).c_str();
    const int handle = read_int();
    const int64_t id = read();
    if (!id) return call_.variable(handle);
    Shared one{name, handle, read_int(), find_region(id), nullptr, nullptr, nullptr};
    Region& region = *one.region;
    Tensor result = one.view < 0 ? call_.variable(handle) : call_.input(one.view);
    require(result.bytes() == region.bytes(), "a variable has changed its shape");
    one.copy = result.out;
    one.assigned = std::move(region.private_value);
    if (const char* own = one.copy ? one.copy : one.assigned.get()) {
      // No worker writes to a region before this one has entered the collective.
      if (std::memcmp(own, region.data(), region.bytes()) != 0) one.changed = own;
    } else {
      call_.assign(handle, one.view);  // That ends the older tensor, unless someone has kept it.
    }
    if (one.view >= 0 && region.borrowers() > 1) {  // Whoever holds an old value must go on seeing it.
      region.detach();
      one.view = -1;
    }
    result.out = region.data();
    regions_.push_back(one.region);
    shared_.push_back(std::move(one));
    return result;
  }

  // If all workers have assigned the same values, each copies in a part.
  void on_agreed() override {
    Group& group = *group_;
    std::vector<int64_t> checksums;
    std::vector<const char*> names;
    for (const Shared& one : shared_) {
      const uint64_t count = one.region->bytes() / sizeof(float);
      checksums.push_back(one.changed ? int64_t{checksum_of(reinterpret_cast<const float*>(one.changed), count)} : -1);
      names.push_back(one.name);
    }
    group.require_same(checksums, names);
    const uint64_t rank = static_cast<uint64_t>(group.transport().rank()), workers = static_cast<uint64_t>(group.size());
    for (const Shared& one : shared_) {
      const uint64_t bytes = one.region->bytes(), part = align_up((bytes + workers - 1) / workers);
      const uint64_t begin = std::min(bytes, rank * part);
      if (one.changed) std::memcpy(one.region->data() + begin, one.changed + begin, std::min(part, bytes - begin));
      if (one.assigned) one.region->populate();
    }
  }

  char* scratch(uint64_t bytes) override { return regions_.emplace_back(scratch_of(*group_, bytes))->data(); }

  void make_copies() override {
    for (const std::shared_ptr<Region>& region : regions_) region->make_copy();
  }

  void use_copies() override {
    for (const std::shared_ptr<Region>& region : regions_) region->use_copy();
  }

  const Kernel& kernel_;
  Call& call_;
  Group* group_ = nullptr;
  const int64_t* next_;
  std::string label_;
  int scalars_input_ = -1;
  const float* scalars_ = nullptr;
  size_t variables_ = 0;
  std::vector<Shared> shared_;
  std::vector<std::shared_ptr<Region>> regions_;  // All that the tasks use.
  Collective collective_{Operation::kUpdate, {}, {}};
};

void compute(void* state, tf::Context* context) {
  Call call(context);
  std::shared_ptr<Group> group;
  try {
    UpdateCall(*static_cast<Kernel*>(state), call).run(group);
  } catch (const std::exception& error) {
    if (group) group->transport().fail(Failure(Fault::kOther, error.what()));
    call.fail(group ? tf::kAborted : tf::kInvalidArgument, error.what());
  }
}

void* create(tf::Construction* construction) {
  auto* kernel = new Kernel;
  read_attributes(construction, [&](const Attributes& attributes) {
    std::istringstream lines(attributes.text("label"));
    std::getline(lines, kernel->label);
    for (std::string name; std::getline(lines, name);) kernel->names.push_back(name);
    const std::string plan = attributes.text("plan");
    kernel->plan.resize(plan.size() / sizeof(int64_t));
    std::memcpy(kernel->plan.data(), plan.data(), plan.size());
  });
  return kernel;
}

}  // namespace

void register_own_kernels(const std::string& prefix) {
  register_table_kernels(prefix);
  register_region_kernels(prefix);
  register_op({prefix + "Update",
               {"extras: T", "operands: O", "variables: V * resource"},
               {"sums: T"},
               {"T: list(type) >= 0", "O: list(type)", "V: int", "plan: string", "label: string"},
               true, compute, create, [](void* kernel) { delete static_cast<Kernel*>(kernel); }});
}

}  // namespace crossdev
