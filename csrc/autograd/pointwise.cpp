#include "pointwise.h"

#include <torch/csrc/autograd/graph_task.h>

#include "../recompute/deferral.h"
#include "../recompute/expression.h"
#include "../saved/direct.h"

namespace safe_ops::autograd {

using torch::autograd::Edge;

class Region {
 public:
  Region(Pointwise& head, const Tensor& dy) : program_(Layout::like(dy)), dy_(dy) {
    add(head, Extent::Whole, /*has_dy=*/true);
    size_t best = 1;
    while (members_.size() < kMostMembers && grow()) best = is_within_limits() ? members_.size() : best;
    members_.resize(best);
  }

  size_t size() const { return members_.size(); }

  variable_list run() {
    c10::SmallVector<recompute::Expression::Leaf, 8> leaves;
    {
      const recompute::LedgerLock lock;
      recompute::Expression saved(program_, /*for_nodes=*/true);
      derive([&](const std::shared_ptr<recompute::Ref>& ref) { return saved.read(ref); });
      for (const auto event : {recompute::Event::Rebuilt, recompute::Event::InPassing}) count(event, saved.cells);
      leaves = std::move(saved.leaves);
    }
    for (const auto& leaf : leaves) program_.give(leaf.loaded, leaf.ref->get());
    const saved::DirectDispatch direct;
    bool stores = false;
    for (Outlet& outlet : outlets_) stores = (outlet.value && store(outlet)) || stores;
    if (stores) program_.run();
    return hand_out();
  }

 private:
  // These keep a program within its bounds. A lone product makes two whole gradients too.
  static constexpr size_t kMostMembers = 12;
  static constexpr int kMostReads = 11, kMostOutlets = 4, kMostWhole = 2;
  static_assert(kMostReads + recompute::Expression::kMostCells + kMostOutlets < Program::kMostOperands);

  // How much of the domain a gradient covers. One of any other shape leaves whole, and the engine sums it.
  enum class Extent { Whole, Rows, Columns };

  struct Member {
    Pointwise* node;
    Extent extent;
    bool has_dy;  // its gradient is the region's
  };

  // The edges from members that lead to one place, and the sum of their gradients.
  struct Outlet {
    const Edge* edge;
    Extent from, to;
    size_t member, index;  // of the first
    bool is_dy;
    int64_t edges = 1;
    bool is_inside = false;
    Symbol value = {};
    Tensor gradient = {};
  };

  static const torch::autograd::InputMetadata& about(const Edge& edge) {
    return edge.function->input_metadata(edge.input_nr);
  }

  bool has_shape(c10::SymIntArrayRef sizes, Extent extent) const {
    const auto whole = program_.domain().sizes();
    if (extent == Extent::Columns ? sizes.empty() : sizes.size() != whole.size()) return false;
    for (size_t d = 0; d < sizes.size(); ++d) {
      const bool is_last = d + 1 == sizes.size(),
                 is_summed = extent != Extent::Whole && is_last == (extent == Extent::Rows);
      if (sizes[d] != (is_summed ? 1 : whole[d + whole.size() - sizes.size()])) return false;
    }
    return true;
  }

  Extent extent_of(const Edge& edge, Extent from) const {
    const auto sizes = about(edge).shape_as_dim_vector();
    if (has_shape(sizes, Extent::Whole) || !program_.can_sum()) return Extent::Whole;
    if (from == Extent::Rows || has_shape(sizes, Extent::Rows)) return Extent::Rows;
    return has_shape(sizes, Extent::Columns) ? Extent::Columns : Extent::Whole;
  }

  Outlet* find(const Edge& edge, Extent from) {
    const auto is_it = [&](const Outlet& each) { return *each.edge == edge && each.from == from; };
    const auto found = std::find_if(outlets_.begin(), outlets_.end(), is_it);
    return found == outlets_.end() ? nullptr : found;
  }

  // A gradient that is the same along each row can join one that is not, unless that is yet to be summed.
  Extent origin(const Edge& edge, Extent from) const {
    return extent_of(edge, from) == Extent::Whole ? Extent::Whole : from;
  }

  void add(Pointwise& node, Extent extent, bool has_dy) {
    members_.push_back({&node, extent, has_dy});
    reads_ += node.reads();
    add_outlets(members_.size() - 1, [](Outlet&, size_t) {});
  }

  template <class Visit>
  void add_outlets(size_t member, const Visit& visit) {
    const auto [node, extent, has_dy] = members_[member];
    for (size_t i = 0; i < node->num_outputs(); ++i) {
      if (!node->wanted(i)) continue;
      const Edge& edge = node->next_edge(i);
      const Extent from = origin(edge, extent);
      Outlet* outlet = find(edge, from);
      if (outlet) {
        ++outlet->edges, outlet->is_dy = false;
      } else {
        outlet = &outlets_.emplace_back(
            Outlet{&edge, from, extent_of(edge, extent), member, i, has_dy && node->passes_on(i)});
      }
      visit(*outlet, i);
    }
  }

  // Takes in the latest node that only members lead to.
  bool grow() {
    Outlet* best = nullptr;
    for (Outlet& outlet : outlets_) {
      const compat::NodePtr& next = outlet.edge->function;
      if (outlet.is_inside || outlet.to == Extent::Columns || !runs_unobserved(next, edges_to(next))) continue;
      const auto* node = dynamic_cast<const Pointwise*>(next.get());
      if (!node || node->released_ || !node->is_fusable() || next->stream() != members_[0].node->stream()) continue;
      if (!has_shape(about(*outlet.edge).shape_as_dim_vector(), outlet.to)) continue;
      if (node->sums_rows() && !has_shape(about(node->next_edge(0)).shape_as_dim_vector(), Extent::Whole)) continue;
      if (!best || next->sequence_nr() > best->edge->function->sequence_nr()) best = &outlet;
    }
    if (!best) return false;
    for (Outlet& outlet : outlets_) outlet.is_inside = outlet.is_inside || *outlet.edge == *best->edge;
    add(static_cast<Pointwise&>(*best->edge->function), best->to, best->is_dy && best->to == Extent::Whole);
    return true;
  }

  int64_t edges_to(const compat::NodePtr& node) const {
    int64_t count = 0;
    for (const Outlet& outlet : outlets_) count += outlet.edge->function == node ? outlet.edges : 0;
    return count;
  }

  bool is_within_limits() const {
    int outlets = 0, whole = 0;
    for (const Outlet& outlet : outlets_) {
      if (outlet.is_inside) continue;
      ++outlets;
      whole += outlet.to == Extent::Whole && !(outlet.is_dy && about(*outlet.edge).options().dtype() == dy_.dtype());
    }
    return reads_ <= kMostReads && outlets <= kMostOutlets && whole <= kMostWhole;
  }

  Symbol total(const Outlet& outlet) {
    const bool sums = outlet.from == Extent::Whole && outlet.to == Extent::Rows;
    return sums ? program_.apply(Op::RowSum, {outlet.value}) : outlet.value;
  }

  void derive(Pointwise::Saved saved) {
    outlets_.clear();
    dy_value_ = program_.load(dy_);
    for (size_t member = 0; member < members_.size(); ++member) {
      const Pointwise& node = *members_[member].node;
      Symbol dy = member ? Symbol() : dy_value_;
      for (Outlet& outlet : outlets_) {
        if (outlet.edge->function.get() != &node) continue;
        dy = dy ? dy + total(outlet) : total(outlet);
        outlet.value = {};
      }
      add_outlets(member, [&](Outlet& outlet, size_t edge) {
        const Symbol term = node.derivative(edge, dy, saved);
        outlet.value = outlet.value ? outlet.value + term : term;
      });
    }
    for (Outlet& outlet : outlets_) outlet.value = outlet.value ? total(outlet) : Symbol();
  }

  // Returns whether the program has to run for it.
  bool store(Outlet& outlet) {
    const Layout& domain = program_.domain();
    const c10::ScalarType dtype = about(*outlet.edge).options().dtype().toScalarType();
    if (outlet.to == Extent::Columns) {
      outlet.gradient = program_.store_column_sums(outlet.value);
      return true;
    }
    if (outlet.to == Extent::Whole && outlet.value.index == dy_value_.index && dtype == dy_.scalar_type()) {
      outlet.gradient = dy_;
      return false;
    }
    c10::DimVector sizes(domain.sizes());
    if (outlet.to == Extent::Rows) sizes.back() = 1;
    outlet.gradient = outlet.to == Extent::Rows ? empty_vector(sizes, dtype, domain.device()) : domain.empty(dtype);
    program_.store(outlet.value, outlet.gradient);
    return true;
  }

  variable_list hand_out() {
    variable_list own(members_[0].node->num_outputs());
    for (Outlet& outlet : outlets_) {
      if (!outlet.value) continue;
      Tensor& gradient = outlet.gradient;
      if (outlet.to == Extent::Columns) {
        if (gradient.size(0) > 1) gradient = gradient.sum(0);
        gradient = saved::alias_of(gradient.view_symint(about(*outlet.edge).shape_as_dim_vector()));
      }
      Pointwise& node = *members_[outlet.member].node;
      variable_list& list = outlet.member ? node.ahead_[torch::autograd::get_current_graph_task_id()] : own;
      list.resize(node.num_outputs());
      list[outlet.index] = std::move(gradient);
    }
    return own;
  }

  ProgramWriter program_;
  const Tensor& dy_;
  Symbol dy_value_;
  c10::SmallVector<Member, kMostMembers> members_;  // each after those that lead to it
  c10::SmallVector<Outlet, 2 * kMostMembers> outlets_;
  int reads_ = 0;

  friend class Pointwise;
};

std::optional<variable_list> Pointwise::run_region(const Tensor& dy, bool even_alone) {
  if (!is_native(dy) || dy.numel() < std::max<int64_t>(smallest_fused, 1) || !safe_ops::is_fusable(dy.scalar_type()) ||
      torch::autograd::get_current_node().get() != this || !post_hooks().empty() ||
      torch::autograd::AnomalyMode::is_enabled() || !has_programs(dy.device(), dy.dim()))
    return std::nullopt;
  if (recompute::may_defer_gradient(dy.numel(), sequence_nr())) return std::nullopt;
  Region region(*this, dy);
  if (region.size() == 1 && !even_alone) return std::nullopt;
  // Another thread's backward pass may be releasing them.
  c10::SmallVector<std::unique_lock<std::mutex>, Region::kMostMembers> locks;
  for (size_t i = 1; i < region.size(); ++i) {
    locks.emplace_back(region.members_[i].node->mutex_);
    if (region.members_[i].node->released_) return std::nullopt;
  }
  return region.run();
}

variable_list Pointwise::backward_of_nothing() {
  auto ahead = ahead_.extract(torch::autograd::get_current_graph_task_id());
  return ahead ? std::move(ahead.mapped()) : variable_list(num_outputs());
}

}  // namespace safe_ops::autograd
