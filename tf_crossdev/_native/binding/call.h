// What all our kernels need: inputs, outputs, errors and registration.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "../core/collective.h"
#include "tf_api.h"

namespace crossdev {

// One execution of a kernel.
class Call {
 public:
  explicit Call(tf::Context* context) : context_(context) {}
  ~Call();

  // Input `index`, with no `out` yet, and TensorFlow's number for its dtype.
  Tensor input(int index, int* type = nullptr);
  // A new output. A large one gets a recycled buffer.
  char* allocate(int index, int type, const std::vector<int64_t>& dims);
  // An output on memory that TensorFlow will not write to. It keeps `owner` for as long as it needs that.
  void lend(int index, int type, const std::vector<int64_t>& dims, char* data, std::shared_ptr<void> owner);
  // Output `index` in the buffer of input `index` if nothing else uses that, else in a new one.
  char* forward(int index, const std::vector<int64_t>& dims, bool* forwarded);
  // The variable behind input `index`, with `out` set. No other tensor shares that memory.
  Tensor variable(int index);
  // Makes input `value` the value of the variable behind input `index`, whatever its shape.
  void assign(int index, int value);
  // Output `index` is input `source`.
  void pass_on(int index, int source);
  // Keeps the memory of the first `count` inputs, and of the outputs that were made while
  // `holds_outputs` was set, for as long as the result lives. Inputs cannot be forwarded after it.
  std::shared_ptr<void> keep_alive(int count);
  // The memory of input `index`, for as long as the result lives. If that `frees_pages` and is the
  // last to hold them, they then go back to the system: TensorFlow's allocator would keep them.
  std::shared_ptr<const char> keep(int index, bool frees_pages);
  void fail(int code, std::string message);

  bool holds_outputs = false;

 private:
  char* data_of_output(tf::Tensor* output);

  tf::Context* const context_;
  tf::OwnedStatus status_;
  std::vector<tf::Tensor*> held_;
};

// A kernel that has no state, and whose errors are its caller's.
template <void (*body)(Call&)>
void guarded(void*, tf::Context* context) {
  Call call(context);
  try {
    body(call);
  } catch (const std::exception& error) {
    call.fail(tf::kInvalidArgument, error.what());
  }
}

struct Attributes {
  tf::Construction* construction;

  int64_t number(const char* name) const;
  int32_t length(const char* name) const;  // Of a list or a text.
  std::string text(const char* name) const;
};

// Fails the kernel's construction if `read` throws.
void read_attributes(tf::Construction* construction, const std::function<void(const Attributes&)>& read);

struct OpDefinition {
  std::string name;
  std::vector<const char*> inputs;
  std::vector<const char*> outputs;
  std::vector<const char*> attributes;
  bool stateful;
  void (*compute)(void*, tf::Context*);
  void* (*create)(tf::Construction*) = nullptr;
  void (*destroy)(void*) = nullptr;
};

// With a kernel for the CPU. Python sets the outputs' static shapes.
void register_op(const OpDefinition& definition);

void register_collective_kernels(const std::string& prefix);
void register_row_kernels(const std::string& prefix);
void register_table_kernels(const std::string& prefix);
void register_own_kernels(const std::string& prefix);  // Each library defines it.

}  // namespace crossdev
