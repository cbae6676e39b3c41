// What all our kernels need: inputs, outputs, errors and registration.
#pragma once

#include <string>
#include <vector>

#include "../core/round.h"
#include "tf_api.h"

namespace crossdev {

// One execution of a kernel.
class Call {
 public:
  explicit Call(tf::Context* context) : context_(context) {}

  // Input `index`, with no `out` yet, and TensorFlow's number for its dtype.
  Tensor input(int index, int* type = nullptr);
  // A new output. A large one gets a recycled buffer.
  char* allocate(int index, int type, const std::vector<int64_t>& dims);
  // Output `index` in the buffer of input `index` if nothing else uses that, else in a new one.
  char* forward(int index, const std::vector<int64_t>& dims, bool* forwarded);
  void fail(int code, const char* message);

 private:
  tf::Context* const context_;
  tf::OwnedStatus status_;
};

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

void register_round_kernels(const std::string& prefix);
void register_row_kernels(const std::string& prefix);

}  // namespace crossdev
