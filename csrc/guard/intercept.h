// Kernels that sit in front of stock's autograd kernels for a few ATen operators.
//
// They are registered on first need and then stay, because the dispatcher's table cannot be changed safely while
// other threads use it. Where they have nothing to do, they pass the call on unchanged.
#pragma once

namespace safe_ops::guard {

// Lets watches and rescues tell a change of shape (unsqueeze_, t_, ...), which bumps the version, from a write.
void intercept_reshapes();

// Sends activations, adds and batch_norm to our ops while the current scope asks for that.
void intercept_ops();

}  // namespace safe_ops::guard
