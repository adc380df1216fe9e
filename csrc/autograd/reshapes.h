// Lets watches and rescues tell a change of shape (unsqueeze_, t_, ...), which bumps the version, from a write.
#pragma once

namespace safe_ops::autograd {

void intercept_reshapes();

}  // namespace safe_ops::autograd
