// Sparing a stock op that saved the tensor which one of our in-place ops is about to overwrite.
//
// The saver cannot be reached from the tensor, but its reference shows in the use counts. The old values are
// then kept, and handed to it during backward, when the whole graph is known. A false alarm costs a copy.
#pragma once

#include "../compat/autograd.h"

namespace safe_ops::autograd {

class SparingHook;

class Sparing {
 public:
  Sparing();
  Sparing(const Sparing&) = delete;
  ~Sparing();

  // Call before the write. `borrowed` is how many references to `target` the caller holds, beyond its Python object's.
  void prepare(const at::Tensor& target, int64_t borrowed);

  // Call once the write is in the history of `target`.
  void attach(const at::Tensor& target);

  // Call before any tensor changes its shape in place.
  static void before_reshape(const at::Tensor& tensor);

 private:
  std::unique_ptr<SparingHook> hook_;
};

}  // namespace safe_ops::autograd
