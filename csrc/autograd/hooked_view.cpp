#include "hooked_view.h"

#include "function.h"

namespace safe_ops::autograd {
namespace {

namespace impl = torch::autograd::impl;
using torch::autograd::CreationMeta;
using torch::autograd::Edge;

// Sends a view's share of its base's gradient along edge 1, in place of straight on along edge 0.
struct Detour final : torch::autograd::Node {
  using Node::Node;
  std::string name() const override { return "SafeHookDetourBackward"; }
  variable_list apply(variable_list&& gradients) override {
    const Tensor& dy = gradients[0];
    return {dy.new_zeros({}).expand_as(dy), dy};
  }
};

// Whether the way from a view down to its base crosses a hook, and otherwise single views alone.
bool leads_through_hook(Edge edge, const Edge& base) {
  bool hooked = false;
  while (edge.is_valid() && edge != base) {
    const auto& node = *edge.function;
    const bool is_hook = node.name() == "BackwardHookFunctionBackward";
    if (!is_hook && (node.num_inputs() != 1 || node.num_outputs() != 1)) return false;
    hooked = hooked || is_hook;
    edge = Edge(node.next_edge(edge.input_nr));
  }
  return hooked && edge.is_valid();
}

}  // namespace

void unlock_hooked_view(const Tensor& tensor) {
  auto* view = impl::get_view_autograd_meta(tensor);
  if (!view || !view->has_bw_view() || view->get_creation_meta() != CreationMeta::IN_CUSTOM_FUNCTION) return;
  const Tensor& base = view->get_backward_view().base_;
  if (base.is_leaf()) return;
  const Edge own = impl::gradient_edge(tensor), direct = impl::gradient_edge(base);
  if (!leads_through_hook(own, direct)) return;
  view->set_creation_meta(CreationMeta::DEFAULT);
  view->set_attr_version(tensor._version() - 1);  // so that its history is derived from the base's again
  connect(compat::make_node<Detour>(edge_list{direct, own}), tensor, /*overwritten=*/true);
}

}  // namespace safe_ops::autograd
