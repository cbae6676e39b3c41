// TensorFlow kernels that run a Group's collectives. They know nothing of the engine behind it.
#include <atomic>
#include <iterator>
#include <numeric>
#include <sstream>

#include "call.h"
#include "library.h"

namespace crossdev {
namespace {

struct Kernel {
  int64_t group = 0;
  int64_t parameter = 0;  // The divisor, whether the collective is optional, or the root.
  std::string label;
  std::vector<std::vector<int64_t>> bounds;  // By tensor, if an all-reduce scatters any.
  // TensorFlow tells whether an input's buffer can be reused only by allocating when it cannot.
  // So each output asks until it is refused once, and takes recycled buffers from then on.
  std::vector<std::atomic<bool>> refused;
};

// A kernel's inputs are the collective's tensors, the handle that orders the collectives, and an all-to-all's counts.
class CollectiveCall {
 public:
  CollectiveCall(Kernel& kernel, Call& call, Operation operation)
      : collective_{operation, kernel.label, {}}, kernel_(kernel), call_(call), types_(kernel.refused.size()) {
    collective_.tensors.reserve(types_.size());
    for (int i = 0; i < count(); ++i) collective_.tensors.push_back(call.input(i, &types_[i]));
    if (operation != Operation::kAllReduce) return;
    for (size_t i = 0; i < kernel.bounds.size(); ++i) collective_.tensors.at(i).bounds = kernel.bounds[i];
  }

  void run(Group& group) {
    auto allocate = [&](const std::vector<int64_t>& rows) { allocate_gathered(rows, group.size()); };
    switch (collective_.operation) {
      case Operation::kAllReduce:
        collective_.divisor = kernel_.parameter;
        allocate_like_inputs();
        return group.all_reduce(collective_);
      case Operation::kBroadcast:
        collective_.root = static_cast<int>(kernel_.parameter);
        allocate_like_inputs();
        return group.broadcast(collective_);
      case Operation::kUpdate:  // It has a kernel of its own.
        return;
      case Operation::kAllToAll: {
        const Tensor counts = call_.input(count() + 1);
        const auto* first = reinterpret_cast<const int64_t*>(counts.in);
        return group.all_to_all(collective_, {first, first + counts.bytes() / sizeof(int64_t)}, allocate);
      }
      case Operation::kAllGather:
        collective_.optional = kernel_.parameter != 0;
        if (!group.all_gather(collective_, allocate)) allocate(std::vector<int64_t>(types_.size() * group.size(), -1));
    }
  }

  // The outputs are the buffers that are going to hold the sums, and the ticket.
  void start(Group& group) {
    auto* ticket = reinterpret_cast<uint64_t*>(call_.allocate(count(), tf::kInt64, {}));
    collective_.divisor = kernel_.parameter;
    call_.holds_outputs = true;
    allocate_like_inputs();
    *ticket = group.start_all_reduce(std::move(collective_), call_.keep_alive(count()));
  }

 private:
  int count() const { return static_cast<int>(types_.size()); }

  void allocate_like_inputs() {
    for (int i = 0; i < count(); ++i) {
      Tensor& tensor = collective_.tensors[i];
      if (kernel_.refused[i]) {
        tensor.out = call_.allocate(i, types_[i], tensor.dims);
        continue;
      }
      bool forwarded = false;
      tensor.out = call_.forward(i, tensor.dims, &forwarded);
      if (!forwarded) kernel_.refused[i] = true;
    }
  }

  // The last output holds `rows`; -1 stands for a collective that was cancelled.
  void allocate_gathered(const std::vector<int64_t>& rows, int workers) {
    for (int i = 0; i < count(); ++i) {
      std::vector<int64_t> dims = collective_.tensors[i].dims;
      const auto first = rows.begin() + static_cast<ptrdiff_t>(i) * workers;
      dims[0] = std::max<int64_t>(0, std::accumulate(first, first + workers, int64_t{0}));
      collective_.tensors[i].out = call_.allocate(i, types_[i], dims);
    }
    char* counts = call_.allocate(count(), tf::kInt64, {count(), workers});
    std::copy(rows.begin(), rows.end(), reinterpret_cast<int64_t*>(counts));
  }

  Collective collective_;
  Kernel& kernel_;
  Call& call_;
  std::vector<int> types_;
};

// Blocks the calling thread while it waits, which spares a small collective two thread switches.
template <Operation operation>
void run(Kernel& kernel, Call& call, Group& group) {
  CollectiveCall(kernel, call, operation).run(group);
}

// An all-reduce in two ops, between which TensorFlow's thread is free. An asynchronous kernel would
// not do: an executor with one thread gets to it only when it has nothing else left to compute.
void start(Kernel& kernel, Call& call, Group& group) { CollectiveCall(kernel, call, Operation::kAllReduce).start(group); }

void finish(Kernel& kernel, Call& call, Group& group) {
  const int count = static_cast<int>(kernel.refused.size());
  const Tensor ticket = call.input(count);
  if (!ticket.dims.empty()) throw std::runtime_error("a ticket must be a scalar");
  group.finish(*reinterpret_cast<const uint64_t*>(ticket.in));
  for (int i = 0; i < count; ++i) call.pass_on(i, i);
}

template <void (*body)(Kernel&, Call&, Group&)>
void compute(void* state, tf::Context* context) {
  Kernel& kernel = *static_cast<Kernel*>(state);
  Call call(context);
  std::shared_ptr<Group> group;
  try {
    group = find_group(kernel.group);
    body(kernel, call, *group);
  } catch (const std::exception& error) {
    // The peers must not wait for a collective that failed here, say for want of memory.
    if (group) group->transport().fail(Failure(Fault::kOther, error.what()));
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
    std::istringstream lines(attributes.text("bounds"));
    for (std::string line; std::getline(lines, line);) {
      std::istringstream numbers(line);
      kernel->bounds.emplace_back(std::istream_iterator<int64_t>(numbers), std::istream_iterator<int64_t>());
    }
  });
  return kernel;
}

template <void (*body)(Kernel&, Call&, Group&)>
void register_collective(const std::string& name, std::vector<const char*> inputs, std::vector<const char*> outputs) {
  register_op({name, std::move(inputs), std::move(outputs),
               {"T: list(type)", "group: int", "parameter: int", "label: string", "bounds: string"}, body != finish,
               compute<body>, create, [](void* kernel) { delete static_cast<Kernel*>(kernel); }});
}

}  // namespace

void register_collective_kernels(const std::string& prefix) {
  const char *tensors = "tensors: T", *order = "order: resource", *results = "results: T", *rows = "rows: int64";
  register_collective<run<Operation::kAllReduce>>(prefix + "AllReduce", {tensors, order}, {results});
  register_collective<run<Operation::kAllGather>>(prefix + "AllGather", {tensors, order}, {results, rows});
  register_collective<run<Operation::kAllToAll>>(prefix + "AllToAll", {tensors, order, "counts: int64"}, {results, rows});
  register_collective<run<Operation::kBroadcast>>(prefix + "Broadcast", {tensors, order}, {results});
  register_collective<start>(prefix + "StartAllReduce", {tensors, order}, {"buffers: T", "ticket: int64"});
  register_collective<finish>(prefix + "FinishAllReduce", {"buffers: T", "ticket: int64"}, {results});
}

}  // namespace crossdev
