#include "stock.h"

#include "../launch/names.h"

namespace safe_ops::ops {

c10::OperatorHandle stock_operator(Act kind, bool in_place) {
  const std::string name = c10::str("aten::", names_of(operator_of(kind)).op, in_place ? "_" : "");
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

at::Tensor stock_activation(const at::Tensor& input, const Activation& act, bool in_place) {
  if (act.kind == Act::None) return input;
  const c10::OperatorHandle op = stock_operator(act.kind, in_place);
  torch::jit::Stack stack = to_stock(input, act);
  stack.resize(op.schema().arguments().size());
  op.callBoxed(stack);
  return stack.front().toTensor();
}

}  // namespace safe_ops::ops
