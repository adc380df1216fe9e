// Sends stock's activations, adds and batch_norm to our ops while the current scope asks for that.
#pragma once

namespace safe_ops::ops {

void route_stock_ops();

}  // namespace safe_ops::ops
