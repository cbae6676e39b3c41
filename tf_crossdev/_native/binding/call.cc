#include "call.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "buffer_pool.h"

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

// The context keeps the data alive, and a reference of ours would prevent its reuse.
char* release(tf::Tensor* tensor) {
  char* data = static_cast<char*>(tf::TensorData(tensor));
  tf::DeleteTensor(tensor);
  return data;
}

Tensor described(tf::Tensor* tensor) {
  std::vector<int64_t> dims(tf::NumDims(tensor));
  for (size_t d = 0; d < dims.size(); ++d) dims[d] = tf::Dim(tensor, static_cast<int>(d));
  return {dtype_of(tf::TensorType(tensor)), std::move(dims), static_cast<char*>(tf::TensorData(tensor))};
}

void copy(tf::Context*, tf::Tensor* from, tf::Tensor* to) {
  if (const size_t bytes = tf::TensorByteSize(from)) std::memcpy(tf::TensorData(to), tf::TensorData(from), bytes);
  tf::DeleteTensor(from);
  tf::DeleteTensor(to);
}

}  // namespace

Call::~Call() {
  for (tf::Tensor* tensor : held_) tf::DeleteTensor(tensor);
}

Tensor Call::input(int index, int* type) {
  tf::Tensor* tensor = nullptr;
  tf::GetInput(context_, index, &tensor, status_);
  status_.check();
  if (type) *type = tf::TensorType(tensor);
  const std::unique_ptr<tf::Tensor, char* (*)(tf::Tensor*)> owned(tensor, release);
  return described(tensor);
}

Tensor Call::variable(int index) {
  tf::Tensor* tensor = nullptr;
  tf::GetInputTensorFromVariable(context_, index, false, false, false, copy, &tensor, status_);
  status_.check();
  if (!tensor) throw std::runtime_error("a variable has been deleted, or has no value yet");
  held_.push_back(tensor);
  Tensor result = described(tensor);
  result.out = const_cast<char*>(result.in);
  return result;
}

void Call::assign(int index, int value) {
  tf::AssignVariable(context_, index, value, false, copy, status_);
  status_.check();
}

char* Call::allocate(int index, int type, const std::vector<int64_t>& dims) {
  const uint64_t bytes = Tensor{dtype_of(type), dims}.bytes();
  const int rank = static_cast<int>(dims.size());
  if (bytes < BufferPool::kSmallest) {
    tf::Tensor* output = tf::AllocateOutput(context_, index, type, dims.data(), rank, bytes, status_);
    status_.check();
    return data_of_output(output);
  }
  tf::Tensor* output = tf::NewTensor(
      type, dims.data(), rank, BufferPool::instance().take(bytes), bytes,
      [](void* data, size_t size, void*) { BufferPool::instance().give_back(data, size); }, nullptr);
  tf::SetOutput(context_, index, output, status_);
  char* data = data_of_output(output);
  status_.check();
  return data;
}

void Call::lend(int index, int type, const std::vector<int64_t>& dims, char* data, std::shared_ptr<void> owner) {
  using Owner = std::shared_ptr<void>;
  tf::Tensor* output = tf::NewTensor(
      type, dims.data(), static_cast<int>(dims.size()), data, Tensor{dtype_of(type), dims}.bytes(),
      [](void*, size_t, void* held) { delete static_cast<Owner*>(held); }, new Owner(std::move(owner)));
  tf::SetOutput(context_, index, output, status_);
  tf::DeleteTensor(output);
  status_.check();
}

char* Call::forward(int index, const std::vector<int64_t>& dims, bool* forwarded) {
  int source = -1;
  tf::Tensor* output = tf::ForwardInputOrAllocateOutput(context_, &index, 1, index, dims.data(),
                                                        static_cast<int>(dims.size()), &source, status_);
  status_.check();
  *forwarded = source >= 0;
  return data_of_output(output);
}

char* Call::data_of_output(tf::Tensor* output) {
  if (!holds_outputs) return release(output);
  held_.push_back(output);
  return static_cast<char*>(tf::TensorData(output));
}

void Call::pass_on(int index, int source) {
  tf::Tensor* tensor = nullptr;
  tf::GetInput(context_, source, &tensor, status_);
  status_.check();
  tf::SetOutput(context_, index, tensor, status_);
  tf::DeleteTensor(tensor);
  status_.check();
}

std::shared_ptr<void> Call::keep_alive(int count) {
  for (int index = 0; index < count; ++index) {
    tf::Tensor* tensor = nullptr;
    tf::GetInput(context_, index, &tensor, status_);
    status_.check();
    held_.push_back(tensor);
  }
  auto kept = std::make_shared<std::vector<std::shared_ptr<tf::Tensor>>>();
  for (tf::Tensor* tensor : std::exchange(held_, {})) kept->emplace_back(tensor, tf::DeleteTensor);
  return kept;
}

std::shared_ptr<const char> Call::keep(int index, bool frees_pages) {
  tf::Tensor* tensor = nullptr;
  tf::GetInput(context_, index, &tensor, status_);
  status_.check();
  return {static_cast<const char*>(tf::TensorData(tensor)), [=](const char* data) {
            const uintptr_t page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE)), start = reinterpret_cast<uintptr_t>(data);
            const uintptr_t begin = (start + page - 1) / page * page, end = (start + tf::TensorByteSize(tensor)) / page * page;
            if (frees_pages && begin < end && tf::TensorMaybeMove(tensor)) {
              madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
            }
            tf::DeleteTensor(tensor);
            if (frees_pages) BufferPool::instance().clear();  // It may have come from a broadcast.
          }};
}

void Call::fail(int code, std::string message) {
  // It may quote a peer's bytes, and TensorFlow cannot raise an error whose text is not UTF-8.
  std::replace_if(message.begin(), message.end(), [](unsigned char letter) { return letter > 127; }, '?');
  tf::SetStatus(status_, code, message.c_str());
  tf::OpKernelContext_Failure(context_, status_);
}

int64_t Attributes::number(const char* name) const {
  tf::OwnedStatus status;
  int64_t value = 0;
  tf::OpKernelConstruction_GetAttrInt64(construction, name, &value, status);
  status.check();
  return value;
}

int32_t Attributes::length(const char* name) const {
  tf::OwnedStatus status;
  int32_t items = 0, letters = 0;
  tf::OpKernelConstruction_GetAttrSize(construction, name, &items, &letters, status);
  status.check();
  return items < 0 ? letters : items;
}

std::string Attributes::text(const char* name) const {
  tf::OwnedStatus status;
  std::string value(static_cast<size_t>(length(name)), '\0');
  tf::OpKernelConstruction_GetAttrString(construction, name, value.data(), value.size(), status);
  status.check();
  return value;
}

void read_attributes(tf::Construction* construction, const std::function<void(const Attributes&)>& read) {
  try {
    read({construction});
  } catch (const std::runtime_error& error) {
    tf::OwnedStatus status;
    tf::SetStatus(status, tf::kInvalidArgument, error.what());
    tf::OpKernelConstruction_Failure(construction, status);
  }
}

void register_op(const OpDefinition& definition) {
  tf::OwnedStatus status;
  const char* name = definition.name.c_str();
  tf::OpBuilder* op = tf::NewOpDefinitionBuilder(name);
  for (const char* input : definition.inputs) tf::OpDefinitionBuilderAddInput(op, input);
  for (const char* output : definition.outputs) tf::OpDefinitionBuilderAddOutput(op, output);
  for (const char* attribute : definition.attributes) tf::OpDefinitionBuilderAddAttr(op, attribute);
  tf::OpDefinitionBuilderSetIsStateful(op, definition.stateful);
  tf::OpDefinitionBuilderSetShapeInferenceFunction(op, tf::ShapeInferenceContextSetUnknownShape);
  tf::RegisterOpDefinition(op, status);
  status.check();
  tf::RegisterKernelBuilder(
      name, tf::NewKernelBuilder(name, "CPU", definition.create, definition.compute, definition.destroy), status);
  status.check();
}

}  // namespace crossdev
