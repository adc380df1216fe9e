// Nodes, saved variables and references.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include <cstring>

#include "version.h"

namespace safe_ops::compat {

using torch::autograd::Node;
using torch::autograd::SavedVariable;

// Nodes moved from std::shared_ptr to c10::intrusive_ptr after 2.11.
using NodePtr = decltype(torch::autograd::Edge::function);

template <class T, class... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_same_v<NodePtr, std::shared_ptr<Node>>) {
    // deleteNode, found through its argument, frees a long graph without recursion.
    return std::shared_ptr<T>(new T(std::forward<Args>(args)...), [](T* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  }
}

inline void announce([[maybe_unused]] const NodePtr& node) {
#if SAFE_OPS_TORCH_AT_LEAST(2, 14)
  torch::autograd::fire_node_creation_hooks(node);
#endif
}

// The unpack hook that a tensor saved now would go through, or null. Needs no GIL.
inline PyObject* top_unpack_hook() {
  const auto& state = at::SavedTensorDefaultHooks::get_tls_state();
  if (state.stack.empty() || state.is_tracing) return nullptr;
  const c10::SafePyObject& unpack = state.stack.top().second;
  return unpack.ptr(&unpack.pyinterpreter());
}

// Whether a node runs a user's backward, in Python or C++. Neither class can be named in a dynamic_cast from here.
inline bool is_custom_function(const Node& node) {
  const char* type = typeid(node).name();
  return std::strstr(type, "PyNode") || std::strstr(type, "CppNode");
}

inline bool has_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() || !node.post_hooks().empty();
}

// The Python object of a TensorImpl or StorageImpl, or null. Needs no GIL.
template <class Impl>
PyObject* python_object(Impl* impl) {
#if SAFE_OPS_TORCH_AT_LEAST(2, 10)
  return impl->pyobj_slot()->load_pyobj();
#else
  return impl->pyobj_slot()->_unchecked_untagged_pyobj();
#endif
}

// References to either, less the one that its Python object holds.
template <class Impl>
int64_t native_references(Impl* impl) {
  bool python_holds = python_object(impl);
#if !SAFE_OPS_TORCH_AT_LEAST(2, 10)
  // Once Python has let go of the object, the reference runs the other way.
  python_holds = python_holds && !impl->pyobj_slot()->owns_pyobj();
#endif
  return int64_t(c10::raw::intrusive_ptr::use_count(impl)) - python_holds;
}

// A VariableVersion is one pointer, which it does not show.
inline const void* identity(const c10::VariableVersion& counter) {
  const void* pointer;
  static_assert(sizeof counter == sizeof pointer);
  std::memcpy(&pointer, &counter, sizeof pointer);
  return pointer;
}

inline bool same_counter(const c10::VariableVersion& a, const c10::VariableVersion& b) {
  return identity(a) == identity(b);
}

// SavedVariable has no accessor for the version it expects, and its register_hooks() would record the history
// that a tensor has after the write.
namespace {

struct SavedData {};
struct SavedVersion {};
auto member(SavedData) -> at::Tensor SavedVariable::*;
auto member(SavedVersion) -> uint32_t SavedVariable::*;
template struct Expose<SavedData, at::Tensor SavedVariable::*, &SavedVariable::data_>;
template struct Expose<SavedVersion, uint32_t SavedVariable::*, &SavedVariable::saved_version_>;

inline at::Tensor& saved_data(SavedVariable& saved) {
  return saved.*member(SavedData{});
}

inline uint32_t& saved_version(SavedVariable& saved) {
  return saved.*member(SavedVersion{});
}

}  // namespace
}  // namespace safe_ops::compat
