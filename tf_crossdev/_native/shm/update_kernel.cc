// The TensorFlow kernel that updates weights in place: here, or divided among a host's workers.
// compiler/update/fused.py writes its plan.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>

#include "../binding/call.h"
#include "../binding/library.h"
#include "region.h"

namespace crossdev {
namespace {

struct Kernel {
  std::string label;
  std::vector<std::string> names;  // The label's further lines: of the weights, then of the slots in regions.
  std::vector<int64_t> plan;
};

// A slot that lives in a region. Its own variable is empty, unless someone has used that.
struct Slot {
  int input;
  std::shared_ptr<Region> region;
  char* own;     // Null if it is empty.
  bool changed;  // It differs from the region, so it has been assigned to.
};

class UpdateCall {
 public:
  UpdateCall(const Kernel& kernel, Call& call)
      : kernel_(kernel), call_(call), next_(kernel.plan.data()), label_(kernel.label) {}

  void run(std::shared_ptr<Group>& group) {
    if (const int64_t id = read()) group = find_group(id);
    const int threads = read_int(), extras = read_int();
    const bool sums = read() != 0;
    scalars_ = reinterpret_cast<const float*>(call_.input(read_int()).in);
    const int nothing = read_int();
    for (int i = 0; i < extras; ++i) {
      int type = 0;
      collective_.tensors.push_back(call_.input(i, &type));
      collective_.tensors[i].out = call_.allocate(i, type, collective_.tensors[i].dims);
    }
    std::vector<Task> tasks(static_cast<size_t>(read()));
    weights_ = tasks.size();
    for (Task& task : tasks) read_task(task);
    if (!group) return run_here(tasks, threads);

    for (size_t i = 0; i < weights_; ++i) tasks[i].name = kernel_.names.at(i).c_str();
    char rate[48];  // Each worker updates its part with its own learning rate, so they compare it.
    std::snprintf(rate, sizeof rate, "\tlearning_rate %.9g", static_cast<double>(scalars_[0]));
    collective_.label = label_ += rate;
    collective_.remark = remark_;
    group->update(collective_, static_cast<size_t>(extras), tasks, sums, [&] { share_changes(*group); });
    for (const Slot& slot : slots_) {
      if (slot.own && slot.region->pinned) std::memcpy(slot.own, slot.region->data(), slot.region->bytes());
      if (slot.own && !slot.region->pinned) call_.assign(slot.input, nothing);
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
    const Tensor weight = call_.variable(read_int());
    task.size = weight.bytes() / sizeof(float);
    task.state.push_back(reinterpret_cast<float*>(weight.out));
    collective_.tensors.push_back({weight.dtype, weight.dims});  // For the workers to compare.
    read_list([&] { task.state.push_back(read_slot(weight.bytes())); });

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
    read_list([&] { task.dense.push_back(read_floats(weight.bytes())); });
    read_list([&] { task.rows.push_back(read_floats(task.touched * weight.bytes(1))); });
    read_list([&] { task.scalars.push_back(scalars_[read()]); });
    task.temporaries = read();
    read_list([&] { task.program.push_back({static_cast<Code>(read()), read(), {read(), read(), read()}}); });
    read_list([&] { task.results.push_back(read()); });
  }

  const float* read_floats(uint64_t bytes) {
    const Tensor tensor = call_.input(read_int());
    require(tensor.bytes() == bytes, "a gradient does not have the shape of its variable");
    return reinterpret_cast<const float*>(tensor.in);
  }

  float* read_slot(uint64_t bytes) {
    const int input = read_int();
    const int64_t id = read();
    const Tensor own = call_.variable(input);
    require(own.bytes() == bytes || (id && own.bytes() == 0), "a slot does not have the shape of its variable");
    if (!id) return reinterpret_cast<float*>(own.out);
    Slot slot{input, find_region(id), own.bytes() ? own.out : nullptr, false};
    require(slot.region->bytes() == bytes, "a slot does not have the size of its shared memory");
    // No worker writes to a region before this one has entered the collective.
    slot.changed = slot.own && std::memcmp(slot.own, slot.region->data(), bytes) != 0;
    if (slot.changed) {
      label_ += "\tslot " + std::to_string(slots_.size());
      remark_ += "\thas assigned to " + kernel_.names.at(weights_ + slots_.size());
    }
    slots_.push_back(slot);
    return reinterpret_cast<float*>(slot.region->data());
  }

  // The labels have agreed, so all workers have assigned to the same slots. Each copies in a part.
  void share_changes(Group& group) const {
    const uint64_t rank = static_cast<uint64_t>(group.transport().rank()), workers = static_cast<uint64_t>(group.size());
    for (const Slot& slot : slots_) {
      const uint64_t bytes = slot.region->bytes(), part = align_up((bytes + workers - 1) / workers);
      const uint64_t begin = std::min(bytes, rank * part);
      if (slot.changed) std::memcpy(slot.region->data() + begin, slot.own + begin, std::min(part, bytes - begin));
    }
  }

  const Kernel& kernel_;
  Call& call_;
  const int64_t* next_;
  std::string label_, remark_;
  const float* scalars_ = nullptr;  // The first is the learning rate.
  size_t weights_ = 0;
  std::vector<Slot> slots_;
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
  register_op({prefix + "Update",
               {"extras: T", "operands: O", "variables: V * resource"},
               {"sums: T"},
               {"T: list(type) >= 0", "O: list(type)", "V: int", "plan: string", "label: string"},
               true, compute, create, [](void* kernel) { delete static_cast<Kernel*>(kernel); }});
}

}  // namespace crossdev
