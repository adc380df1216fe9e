// For work of our own in the middle of someone else's operator or backward pass.
#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace safe_ops::saved {

// Sends operators straight to the device's kernels, past autograd, autocast and the user's modes.
struct DirectDispatch {
  c10::InferenceMode ordinary{false};
  c10::NoGradGuard no_grad;
  c10::impl::ForceDispatchKeyGuard keys{c10::default_included_set,
                                        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

}  // namespace safe_ops::saved
