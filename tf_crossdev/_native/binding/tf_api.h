// The few functions of TensorFlow's C API for plug-ins that the kernels use, found at run time.
// Linking nothing from TensorFlow lets one binary serve all its versions and build without it.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace crossdev::tf {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;
struct Context;
struct ShapeContext;
struct Shape;

constexpr int kOk = 0;
constexpr int kInvalidArgument = 3;
constexpr int kAborted = 10;
constexpr int kInt64 = 9;

using ShapeFunction = void (*)(ShapeContext*, Status*);
using Copier = void (*)(Context*, Tensor* from, Tensor* to);
using Deallocator = void (*)(void* data, size_t bytes, void* argument);

#define CROSSDEV_TF_FUNCTIONS(F)                                                                   \
  F(Status*, NewStatus, void)                                                                      \
  F(void, DeleteStatus, Status*)                                                                   \
  F(void, SetStatus, Status*, int, const char*)                                                    \
  F(int, GetCode, const Status*)                                                                   \
  F(const char*, Message, const Status*)                                                           \
  F(Tensor*, NewTensor, int, const int64_t*, int, void*, size_t, Deallocator, void*)               \
  F(Tensor*, TensorMaybeMove, Tensor*)                                                             \
  F(void, DeleteTensor, Tensor*)                                                                   \
  F(int, TensorType, const Tensor*)                                                                \
  F(int, NumDims, const Tensor*)                                                                   \
  F(int64_t, Dim, const Tensor*, int)                                                              \
  F(void*, TensorData, const Tensor*)                                                              \
  F(size_t, TensorByteSize, const Tensor*)                                                         \
  F(OpBuilder*, NewOpDefinitionBuilder, const char*)                                               \
  F(void, OpDefinitionBuilderAddAttr, OpBuilder*, const char*)                                     \
  F(void, OpDefinitionBuilderAddInput, OpBuilder*, const char*)                                    \
  F(void, OpDefinitionBuilderAddOutput, OpBuilder*, const char*)                                   \
  F(void, OpDefinitionBuilderSetIsStateful, OpBuilder*, bool)                                      \
  F(void, OpDefinitionBuilderSetShapeInferenceFunction, OpBuilder*, ShapeFunction)                 \
  F(void, RegisterOpDefinition, OpBuilder*, Status*)                                               \
  F(void, ShapeInferenceContextSetUnknownShape, ShapeContext*, Status*)                            \
  F(KernelBuilder*, NewKernelBuilder, const char*, const char*, void* (*)(Construction*),          \
    void (*)(void*, Context*), void (*)(void*))                                                    \
  F(void, RegisterKernelBuilder, const char*, KernelBuilder*, Status*)                             \
  F(void, OpKernelConstruction_GetAttrInt64, Construction*, const char*, int64_t*, Status*)        \
  F(void, OpKernelConstruction_GetAttrSize, Construction*, const char*, int32_t*, int32_t*,        \
    Status*)                                                                                       \
  F(void, OpKernelConstruction_GetAttrString, Construction*, const char*, char*, size_t, Status*)  \
  F(void, OpKernelConstruction_Failure, Construction*, Status*)                                    \
  F(void, GetInput, Context*, int, Tensor**, Status*)                                              \
  F(Tensor*, AllocateOutput, Context*, int, int, const int64_t*, int, size_t, Status*)             \
  F(Tensor*, ForwardInputOrAllocateOutput, Context*, const int*, int, int, const int64_t*, int,    \
    int*, Status*)                                                                                 \
  F(void, SetOutput, Context*, int, const Tensor*, Status*)                                        \
  F(void, OpKernelContext_Failure, Context*, Status*)

// Some builds of TensorFlow, such as 2.20, lack these. Only the fused update needs them.
#define CROSSDEV_TF_VARIABLE_FUNCTIONS(F)                                                          \
  F(void, GetInputTensorFromVariable, Context*, int, bool, bool, bool, Copier, Tensor**, Status*)  \
  F(void, AssignVariable, Context*, int, int, bool, Copier, Status*)

#define CROSSDEV_DECLARE(Result, name, ...) inline Result (*name)(__VA_ARGS__) = nullptr;
CROSSDEV_TF_FUNCTIONS(CROSSDEV_DECLARE)
CROSSDEV_TF_VARIABLE_FUNCTIONS(CROSSDEV_DECLARE)
#undef CROSSDEV_DECLARE

// Fills in the functions above from the TensorFlow that this process has loaded.
inline void find_functions() {
  void* library = dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD);
  if (!library) throw std::runtime_error("libtensorflow_framework.so.2 is not loaded");
#define CROSSDEV_FIND(Result, name, ...) name = reinterpret_cast<decltype(name)>(dlsym(library, "TF_" #name));
#define CROSSDEV_REQUIRE(Result, name, ...) \
  if (!name) throw std::runtime_error("this TensorFlow lacks TF_" #name);
  CROSSDEV_TF_FUNCTIONS(CROSSDEV_FIND)
  CROSSDEV_TF_VARIABLE_FUNCTIONS(CROSSDEV_FIND)
  CROSSDEV_TF_FUNCTIONS(CROSSDEV_REQUIRE)
#undef CROSSDEV_REQUIRE
#undef CROSSDEV_FIND
}

class OwnedStatus {
 public:
  OwnedStatus() : status_(NewStatus()) {}
  ~OwnedStatus() { DeleteStatus(status_); }
  OwnedStatus(const OwnedStatus&) = delete;
  OwnedStatus& operator=(const OwnedStatus&) = delete;

  operator Status*() const { return status_; }
  void check() const {
    if (GetCode(status_) != kOk) throw std::runtime_error(Message(status_));
  }

 private:
  Status* const status_;
};

}  // namespace crossdev::tf
