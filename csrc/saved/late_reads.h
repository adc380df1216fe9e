// Catching code that reads an overwritten tensor during backward without having saved it.
//
// A custom Function may keep `ctx.x`, and a checkpoint or a hook may capture a tensor in a closure. Nothing tells us of
// those, so after a write that stock would have refused, the inputs of every operator are looked at. A read on behalf
// of a node that is older than the write is an error, wherever stock would have raised one for that write.
//
// So is a built-in node's read of an alias with a version counter of its own, which it has saved outside any scope.
#pragma once

namespace safe_ops::saved {

// Operators are observed only while the count is above zero. Call it with the barriers' lock held.
void count_accessed_claims(int change);

}  // namespace safe_ops::saved
