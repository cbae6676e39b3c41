// TensorFlow kernels that run a Group's rounds. They know nothing of the engine behind it.
#include <atomic>
#include <numeric>

#include "call.h"
#include "library.h"

namespace crossdev {
namespace {

struct Kernel {
  int64_t group = 0;
  int64_t parameter = 0;  // The divisor, whether the round is optional, or the root.
  std::string label;
  // TensorFlow tells whether an input's buffer can be reused only by allocating when it cannot.
  // So each output asks until it is refused once, and takes recycled buffers from then on.
  std::vector<std::atomic<bool>> refused;
};

// A kernel's inputs are the round's tensors, the handle that orders the rounds, and an all-to-all's counts.
class RoundCall {
 public:
  RoundCall(Kernel& kernel, Call& call, Operation operation)
      : round_{operation, kernel.label, {}}, kernel_(kernel), call_(call), types_(kernel.refused.size()) {
    round_.tensors.reserve(types_.size());
    for (int i = 0; i < count(); ++i) round_.tensors.push_back(call.input(i, &types_[i]));
  }

  void run(Group& group) {
    auto allocate = [&](const std::vector<int64_t>& rows) { allocate_gathered(rows, group.size()); };
    switch (round_.operation) {
      case Operation::kAllReduce:
        round_.divisor = kernel_.parameter;
        allocate_like_inputs();
        return group.all_reduce(round_);
      case Operation::kBroadcast:
        round_.root = static_cast<int>(kernel_.parameter);
        allocate_like_inputs();
        return group.broadcast(round_);
      case Operation::kUpdate:  // It has a kernel of its own.
        return;
      case Operation::kAllToAll: {
        const Tensor counts = call_.input(count() + 1);
        const auto* first = reinterpret_cast<const int64_t*>(counts.in);
        return group.all_to_all(round_, {first, first + counts.bytes() / sizeof(int64_t)}, allocate);
      }
      case Operation::kAllGather:
        round_.optional = kernel_.parameter != 0;
        if (!group.all_gather(round_, allocate)) allocate(std::vector<int64_t>(types_.size() * group.size(), -1));
    }
  }

 private:
  int count() const { return static_cast<int>(types_.size()); }

  void allocate_like_inputs() {
    for (int i = 0; i < count(); ++i) {
      Tensor& tensor = round_.tensors[i];
      if (kernel_.refused[i]) {
        tensor.out = call_.allocate(i, types_[i], tensor.dims);
        continue;
      }
      bool forwarded = false;
      tensor.out = call_.forward(i, tensor.dims, &forwarded);
      if (!forwarded) kernel_.refused[i] = true;
    }
  }

  // The last output holds `rows`; -1 stands for a round that was called off.
  void allocate_gathered(const std::vector<int64_t>& rows, int workers) {
    for (int i = 0; i < count(); ++i) {
      std::vector<int64_t> dims = round_.tensors[i].dims;
      const auto first = rows.begin() + static_cast<ptrdiff_t>(i) * workers;
      dims[0] = std::max<int64_t>(0, std::accumulate(first, first + workers, int64_t{0}));
      round_.tensors[i].out = call_.allocate(i, types_[i], dims);
    }
    char* counts = call_.allocate(count(), tf::kInt64, {count(), workers});
    std::copy(rows.begin(), rows.end(), reinterpret_cast<int64_t*>(counts));
  }

  Round round_;
  Kernel& kernel_;
  Call& call_;
  std::vector<int> types_;
};

// Blocks one of TensorFlow's threads while it waits, and never more: the handle lets a process
// run one round at a time. An asynchronous kernel would add two thread switches to each round.
template <Operation operation>
void compute(void* state, tf::Context* context) {
  Kernel& kernel = *static_cast<Kernel*>(state);
  Call call(context);
  std::shared_ptr<Group> group;
  try {
    group = find_group(kernel.group);
    RoundCall(kernel, call, operation).run(*group);
  } catch (const std::exception& error) {
    // The peers must not wait for a round that failed here, say for want of memory.
    if (group) group->medium().fail(Failure(Fault::kOther, error.what()));
    call.fail(tf::kAborted, error.what());
  }
}

void* create(tf::Construction* construction) {
  auto* kernel = new Kernel;
  read_attributes(construction, [&](const Attributes& attributes) {
    kernel->group = attributes.number("group");
    kernel->parameter = attributes.number("parameter");
    kernel->refused = std::vector<std::atomic<bool>>(attributes.length("T"));
    kernel->label = attributes.text("label");
  });
  return kernel;
}

template <Operation operation>
void register_round(const std::string& name, std::vector<const char*> outputs) {
  std::vector<const char*> inputs{"tensors: T", "order: resource"};
  if (operation == Operation::kAllToAll) inputs.push_back("counts: int64");
  register_op({name, std::move(inputs), std::move(outputs),
               {"T: list(type)", "group: int", "parameter: int", "label: string"}, true, compute<operation>,
               create, [](void* kernel) { delete static_cast<Kernel*>(kernel); }});
}

}  // namespace

void register_round_kernels(const std::string& prefix) {
  register_round<Operation::kAllReduce>(prefix + "AllReduce", {"results: T"});
  register_round<Operation::kAllGather>(prefix + "AllGather", {"results: T", "rows: int64"});
  register_round<Operation::kAllToAll>(prefix + "AllToAll", {"results: T", "rows: int64"});
  register_round<Operation::kBroadcast>(prefix + "Broadcast", {"results: T"});
}

}  // namespace crossdev
