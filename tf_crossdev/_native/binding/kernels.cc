// TensorFlow kernels that run a Group's rounds. They know nothing of the engine behind it.
#include <atomic>
#include <numeric>
#include <vector>

#include "buffer_pool.h"
#include "library.h"
#include "tf_api.h"

namespace crossdev {
namespace {

// By the numbers of TensorFlow's DataType, which its file formats fix.
Dtype dtype_of(int type) {
  switch (type) {
    case 1: return {"float32", 4, Number::kF32};
    case 2: return {"float64", 8, Number::kF64};
    case 3: return {"int32", 4, Number::kI32};
    case 4: return {"uint8", 1, Number::kI8};
    case 5: return {"int16", 2, Number::kI16};
    case 6: return {"int8", 1, Number::kI8};
    case 8: return {"complex64", 8, Number::kF32};
    case 9: return {"int64", 8, Number::kI64};
    case 10: return {"bool", 1, Number::kOpaque};
    case 14: return {"bfloat16", 2, Number::kBF16};
    case 17: return {"uint16", 2, Number::kI16};
    case 18: return {"complex128", 16, Number::kF64};
    case 19: return {"float16", 2, Number::kF16};
    case 22: return {"uint32", 4, Number::kI32};
    case 23: return {"uint64", 8, Number::kI64};
    default: throw std::runtime_error("cannot send TensorFlow's DataType " + std::to_string(type));
  }
}

struct Kernel {
  int64_t group = 0;
  int64_t parameter = 0;  // The divisor, whether the round is optional, or the root.
  std::string label;
  // TensorFlow tells whether an input's buffer can be reused only by allocating when it cannot.
  // So each output asks until it is refused once, and takes recycled buffers from then on.
  std::vector<std::atomic<bool>> refused;
};

// One execution of a kernel. Its inputs are the tensors and then the handle that orders rounds.
class Call {
 public:
  Call(Kernel& kernel, tf::Context* context, Operation operation)
      : round{operation, kernel.label, {}}, kernel_(kernel), context_(context) {
    const int count = tf::NumInputs(context) - 1;
    round.tensors.reserve(count);
    for (int i = 0; i < count; ++i) {
      tf::Tensor* input = nullptr;
      tf::GetInput(context, i, &input, status_);
      status_.check();
      std::vector<int64_t> dims(tf::NumDims(input));
      for (size_t d = 0; d < dims.size(); ++d) dims[d] = tf::Dim(input, static_cast<int>(d));
      types_.push_back(tf::TensorType(input));
      const char* data = release(input);
      round.tensors.push_back({dtype_of(types_.back()), std::move(dims), data});
    }
  }

  void allocate_like_inputs() {
    for (int i = 0; i < count(); ++i) {
      Tensor& tensor = round.tensors[i];
      if (kernel_.refused[i]) {
        tensor.out = allocate(i, types_[i], tensor.dims);
        continue;
      }
      int forwarded = -1;
      tf::Tensor* output = tf::ForwardInputOrAllocateOutput(
          context_, &i, 1, i, tensor.dims.data(), static_cast<int>(tensor.dims.size()), &forwarded, status_);
      status_.check();
      tensor.out = release(output);
      if (forwarded < 0) kernel_.refused[i] = true;
    }
  }

  // The last output holds `rows`; -1 stands for a round that was called off.
  void allocate_gathered(const std::vector<int64_t>& rows, int workers) {
    for (int i = 0; i < count(); ++i) {
      std::vector<int64_t> dims = round.tensors[i].dims;
      const auto first = rows.begin() + static_cast<ptrdiff_t>(i) * workers;
      dims[0] = std::max<int64_t>(0, std::accumulate(first, first + workers, int64_t{0}));
      round.tensors[i].out = allocate(i, types_[i], dims);
    }
    char* counts = allocate(count(), tf::kInt64, {count(), workers});
    std::copy(rows.begin(), rows.end(), reinterpret_cast<int64_t*>(counts));
  }

  Round round;

 private:
  int count() const { return static_cast<int>(round.tensors.size()); }

  // The context keeps the data alive, and a reference of ours would prevent its reuse.
  static char* release(tf::Tensor* tensor) {
    char* data = static_cast<char*>(tf::TensorData(tensor));
    tf::DeleteTensor(tensor);
    return data;
  }

  char* allocate(int index, int type, const std::vector<int64_t>& dims) {
    const uint64_t bytes = Tensor{dtype_of(type), dims}.bytes();
    const int rank = static_cast<int>(dims.size());
    if (bytes < BufferPool::kSmallest) {
      tf::Tensor* output = tf::AllocateOutput(context_, index, type, dims.data(), rank, bytes, status_);
      status_.check();
      return release(output);
    }
    tf::Tensor* output = tf::NewTensor(
        type, dims.data(), rank, BufferPool::instance().take(bytes), bytes,
        [](void* data, size_t size, void*) { BufferPool::instance().give_back(data, size); }, nullptr);
    tf::SetOutput(context_, index, output, status_);
    char* data = release(output);
    status_.check();
    return data;
  }

  Kernel& kernel_;
  tf::Context* const context_;
  tf::OwnedStatus status_;
  std::vector<int> types_;
};

void run(Group& group, Call& call, int64_t parameter) {
  Round& round = call.round;
  switch (round.operation) {
    case Operation::kAllReduce:
      round.divisor = parameter;
      call.allocate_like_inputs();
      return group.all_reduce(round);
    case Operation::kBroadcast:
      round.root = static_cast<int>(parameter);
      call.allocate_like_inputs();
      return group.broadcast(round);
    case Operation::kAllGather:
      round.optional = parameter != 0;
      auto allocate = [&](const std::vector<int64_t>& rows) { call.allocate_gathered(rows, group.size()); };
      if (!group.all_gather(round, allocate)) {
        allocate(std::vector<int64_t>(round.tensors.size() * group.size(), -1));
      }
  }
}

// Blocks one of TensorFlow's threads while it waits, and never more: the handle lets a process
// run one round at a time. An asynchronous kernel would add two thread switches to each round.
template <Operation operation>
void compute(void* state, tf::Context* context) {
  Kernel& kernel = *static_cast<Kernel*>(state);
  std::shared_ptr<Group> group;
  try {
    group = find_group(kernel.group);
    Call call(kernel, context, operation);
    run(*group, call, kernel.parameter);
  } catch (const std::exception& error) {
    // The peers must not wait for a round that failed here, say for want of memory.
    if (group) group->medium().fail(Failure(Fault::kOther, error.what()));
    tf::OwnedStatus status;
    tf::SetStatus(status, tf::kAborted, error.what());
    tf::OpKernelContext_Failure(context, status);
  }
}

void* create(tf::Construction* construction) {
  auto* kernel = new Kernel;
  tf::OwnedStatus status;
  try {
    int32_t tensors = 0, letters = 0, unused = 0;
    tf::OpKernelConstruction_GetAttrInt64(construction, "group", &kernel->group, status);
    status.check();
    tf::OpKernelConstruction_GetAttrInt64(construction, "parameter", &kernel->parameter, status);
    status.check();
    tf::OpKernelConstruction_GetAttrSize(construction, "T", &tensors, &unused, status);
    status.check();
    kernel->refused = std::vector<std::atomic<bool>>(tensors);
    tf::OpKernelConstruction_GetAttrSize(construction, "label", &unused, &letters, status);
    status.check();
    kernel->label.resize(letters);
    tf::OpKernelConstruction_GetAttrString(construction, "label", kernel->label.data(), letters, status);
    status.check();
  } catch (const std::runtime_error&) {
    tf::OpKernelConstruction_Failure(construction, status);
  }
  return kernel;
}

template <Operation operation>
void register_kernel(const std::string& name) {
  tf::OwnedStatus status;
  tf::OpBuilder* op = tf::NewOpDefinitionBuilder(name.c_str());
  tf::OpDefinitionBuilderAddInput(op, "tensors: T");
  tf::OpDefinitionBuilderAddInput(op, "order: resource");
  tf::OpDefinitionBuilderAddOutput(op, "results: T");
  if (operation == Operation::kAllGather) tf::OpDefinitionBuilderAddOutput(op, "rows: int64");
  for (const char* attribute : {"T: list(type)", "group: int", "parameter: int", "label: string"}) {
    tf::OpDefinitionBuilderAddAttr(op, attribute);
  }
  tf::OpDefinitionBuilderSetIsStateful(op, true);
  // Python sets the static shapes.
  tf::OpDefinitionBuilderSetShapeInferenceFunction(op, tf::ShapeInferenceContextSetUnknownShape);
  tf::RegisterOpDefinition(op, status);
  status.check();

  tf::KernelBuilder* builder = tf::NewKernelBuilder(
      name.c_str(), "CPU", create, compute<operation>, [](void* kernel) { delete static_cast<Kernel*>(kernel); });
  tf::RegisterKernelBuilder(name.c_str(), builder, status);
  status.check();
}

}  // namespace

void register_kernels() {
  const std::string prefix = kOpPrefix;
  tf::find_functions();
  register_kernel<Operation::kAllReduce>(prefix + "AllReduce");
  register_kernel<Operation::kAllGather>(prefix + "AllGather");
  register_kernel<Operation::kBroadcast>(prefix + "Broadcast");
}

}  // namespace crossdev
