#include "replay.h"

#include <ATen/ScalarOps.h>
#include <c10/util/ScopeExit.h>

#include "../saved/direct.h"
#include "../saved/host.h"
#include "../saved/reading.h"

namespace safe_ops::recompute {
namespace {

// A view that was mostly gaps has been copied without them, and a kernel may round otherwise on other strides.
Tensor with_strides(Tensor values, const saved::Geometry& geometry) {
  const auto strides = c10::IntArrayRef(geometry.strides);
  if (values.strides() == strides || std::count(strides.begin(), strides.end(), 0)) return values;
  Tensor spread = values.new_empty_strided(values.sizes(), strides);
  return spread.copy_(values);
}

}  // namespace

// A tensor is held here and by the kernel that makes the recipe, or else by their one list and by autograd's copy of
// that. Python's bindings hold it too, unless it is a method's `self`.
Replay::Replay(c10::OperatorHandle op, std::vector<c10::IValue> arguments, int64_t bytes, bool picks)
    : op_(op), in_place_(op.schema().is_mutable()), arguments_(std::move(arguments)) {
  work.moved = bytes;
  only_picks = picks;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    c10::IValue& argument = arguments_[i];
    if (is_list_of_tensors(argument)) {
      Gap& gap = gaps_.emplace_back(Gap{i, argument.isTensorList() ? Form::List : Form::OptionalList});
      for (const c10::IValue& item : argument.toListRef()) {
        if (gap.given.emplace_back(is_given(item))) add_ingredient(item.toTensor(), bytes, /*borrowed=*/3);
      }
      argument = {};
    } else if (is_given(argument)) {
      const Tensor tensor = std::exchange(argument, {}).toTensor();
      gaps_.push_back({i, is_number(tensor) ? Form::Number : Form::Tensor});
      if (is_number(tensor)) {
        argument = number_in(tensor);
      } else {
        // Autocast casts a weight that was some other operator's argument.
        const bool may_be_self =
            i == 0 && !(op.operator_name().name == "aten::_to_copy" && saved::host.is_parameter(tensor));
        add_ingredient(tensor, bytes, /*borrowed=*/may_be_self ? 2 : 3);
      }
    }
  }
}

void Replay::add_ingredient(const Tensor& tensor, int64_t bytes, int64_t borrowed) {
  work.moved += std::min({tensor.nbytes(), tensor.storage().nbytes(), only_picks ? size_t(bytes) : SIZE_MAX});
  if (in_place_ && ingredients.empty()) return ingredients.push_back(Ingredient::overwritten(tensor));
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return void(ingredients.emplace_back());  // of a rare type
  Ingredient& added = ingredients.emplace_back(Ingredient::of(tensor, borrowed));
  if (added.is_unreliable() && policy::is_negligible(tensor.nbytes(), bytes)) {
    const saved::DirectDispatch direct;
    added = Ingredient::owned(copies.emplace_back(tensor.clone()));
  }
}

Tensor Replay::run(std::vector<Tensor>& inputs, const Layout& layout) const {
  saved::Reading reading;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (i == 0 && in_place_) {
      if (!is_spare(inputs[0], layout)) inputs[0] = layout.empty().copy_(inputs[0]);
    } else {
      inputs[i] = with_strides(std::move(inputs[i]), ingredients[i].geometry);
      reading.add(inputs[i]);
    }
  }
  torch::jit::Stack stack = arguments_;
  auto input = inputs.begin();
  for (const auto& [index, form, given] : gaps_) {
    if (form == Form::Number) {
      stack[index] = at::native::wrapped_scalar_tensor(stack[index].toScalar());
    } else if (form == Form::Tensor) {
      stack[index] = *input++;
    } else {
      const c10::TypePtr tensor = c10::TensorType::get();
      c10::impl::GenericList list(form == Form::List ? tensor : c10::OptionalType::ofTensor());
      for (const bool is_there : given) list.push_back(is_there ? c10::IValue(*input++) : c10::IValue());
      stack[index] = std::move(list);
    }
  }
  const auto restore = c10::make_scope_exit([before = precision.impose()] { before.impose(); });
  auto& routes = saved::this_thread().replay_routes;
  const auto unroute = c10::make_scope_exit([&, before = std::exchange(routes, was_routed_)] { routes = before; });
  const auto call = [&] { op_.callBoxed(stack); };
  draw ? draw->repeat(call) : call();
  return std::move(stack.front()).toTensor();
}

}  // namespace safe_ops::recompute
