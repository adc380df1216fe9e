#include "pointwise.h"

#include <torch/csrc/autograd/graph_task.h>

#include "../recompute/deferral.h"
#include "../recompute/expression.h"
#include "../saved/direct.h"
#include "region.h"

namespace safe_ops::autograd {
namespace {

using Outlet = Region::Outlet;
using Symbols = c10::SmallVector<Symbol, 2 * Region::kMostMembers>;  // for each outlet
static_assert(Region::kMostReads + recompute::Expression::kMostCells + Region::kMostOutlets < Program::kMostOperands);

// Stock's result then takes its strides from the other operand.
bool is_expanded(const Tensor& tensor) {
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1 && tensor.stride(d) == 0) return true;
  }
  return false;
}

Symbols derive(const Region& region, Symbol dy, Pointwise::Saved saved) {
  Symbols values(region.outlets.size());
  const auto total = [&](size_t place) {
    const Outlet& outlet = region.outlets[place];
    const bool sums = outlet.from == Extent::Whole && outlet.to == Extent::Rows;
    return sums ? dy.writer->apply(Op::RowSum, {values[place]}) : values[place];
  };
  const auto accumulate = [](Symbol& sum, Symbol term) { sum = sum ? sum + term : term; };
  for (const Region::Member& member : region.members) {
    Symbol own = &member == region.members.begin() ? dy : Symbol();
    for (size_t place = 0; place < values.size(); ++place) {
      if (region.outlets[place].edge->function.get() == member.node) accumulate(own, total(place));
    }
    for (size_t edge = 0; edge < member.node->num_outputs(); ++edge) {
      if (member.node->task_should_compute_output(edge))
        accumulate(values[region.outlet_of(member, edge)], member.node->derivative(edge, own, saved));
    }
  }
  for (size_t place = 0; place < values.size(); ++place)
    values[place] = region.outlets[place].is_inside ? Symbol() : total(place);
  return values;
}

// The engine sums a gradient first and casts it afterwards, and a leaf may want its gradient in another dtype.
Tensor store(const Region& region, const Outlet& outlet, Symbol value) {
  ProgramWriter& program = *value.writer;
  if (outlet.to == Extent::Columns) return program.store_column_sums(value);
  const bool is_final =
      outlet.edge->function->num_outputs() && region.has_shape(outlet.target().shape_as_dim_vector(), outlet.to);
  const c10::ScalarType dtype = is_final ? outlet.target().options().dtype().toScalarType() : outlet.dtype;
  const Layout& domain = program.domain();
  c10::DimVector sizes(domain.sizes());
  if (outlet.to == Extent::Rows) sizes.back() = 1;
  Tensor gradient = outlet.to == Extent::Rows ? empty_vector(sizes, dtype, domain.device()) : domain.empty(dtype);
  program.store(value, gradient);
  return gradient;
}

// The gradient of each outlet that leads outside. There are none if a saved tensor is no longer what it was.
variable_list compute(const Region& region, ProgramWriter& program, const Tensor& dy) {
  std::optional<recompute::LedgerLock> lock(std::in_place);
  recompute::Expression saved(program, /*for_nodes=*/true);
  const Symbols values = derive(region, program.load(dy), [&](const auto& ref) { return saved.read(ref); });
  lock.reset();
  for (const auto& leaf : saved.leaves) {
    if (!program.give(leaf.loaded, leaf.ref->get())) return {};
  }
  for (const auto event : {recompute::Event::Rebuilt, recompute::Event::InPassing}) count(event, saved.cells);
  const saved::DirectDispatch direct;
  variable_list gradients(values.size());
  bool stores = false;
  for (size_t place = 0; place < values.size(); ++place) {
    const Outlet& outlet = region.outlets[place];
    if (outlet.is_inside) continue;
    Tensor& gradient = gradients[place] = outlet.source == 0 ? dy : Tensor();
    for (size_t earlier = 0; earlier < place; ++earlier) {
      if (region.outlets[earlier].source == outlet.source && gradients[earlier].defined())
        gradient = gradients[earlier];
    }
    if (!gradient.defined()) gradient = store(region, outlet, values[place]), stores = true;
  }
  if (stores) program.run();
  for (size_t place = 0; place < values.size(); ++place) {
    const Outlet& outlet = region.outlets[place];
    if (outlet.to != Extent::Columns) continue;
    const Tensor sums = gradients[place].size(0) > 1 ? gradients[place].sum(0) : gradients[place];
    gradients[place] = sums.view_symint(outlet.target().shape_as_dim_vector()).to(outlet.dtype);
  }
  return gradients;
}

}  // namespace

std::optional<variable_list> Pointwise::run_region(const Tensor& dy, bool even_alone) {
  if (!is_native(dy) || !recompute::is_large_enough_to_fuse(dy) || !safe_ops::is_fusable(dy.scalar_type()) ||
      is_expanded(dy) || torch::autograd::get_current_node().get() != this || !post_hooks().empty() ||
      torch::autograd::AnomalyMode::is_enabled() || recompute::may_defer_gradient(dy.numel(), sequence_nr()) ||
      !has_programs(dy.device(), dy.dim()))
    return std::nullopt;
  ProgramWriter program(Layout::like(dy));
  const Region region(*this, program);
  const auto others = c10::ArrayRef<Region::Member>(region.members).slice(1);
  if (others.empty() && !even_alone) return std::nullopt;
  // Another thread's backward pass may be releasing them.
  c10::SmallVector<std::unique_lock<std::mutex>, Region::kMostMembers> locks;
  for (const Region::Member& member : others) {
    locks.emplace_back(member.node->mutex_);
    if (member.node->released_) return std::nullopt;
  }
  variable_list gradients = compute(region, program, dy), own(num_outputs());
  if (gradients.empty()) return std::nullopt;
  const int pass = torch::autograd::get_current_graph_task_id();
  for (const Region::Member& member : others) member.node->ahead_.push_back({pass, {}});
  for (size_t place = 0; place < gradients.size(); ++place) {
    const Outlet& outlet = region.outlets[place];
    Tensor* const list = outlet.member ? region.members[outlet.member].node->ahead_.back().gradients : own.data();
    list[outlet.index] = std::move(gradients[place]);
  }
  return own;
}

variable_list Pointwise::backward_of_nothing() {
  const int pass = torch::autograd::get_current_graph_task_id();
  const auto found = std::find_if(ahead_.begin(), ahead_.end(), [&](const Ahead& each) { return each.pass == pass; });
  if (found == ahead_.end()) return variable_list(num_outputs());
  variable_list gradients(found->gradients, found->gradients + num_outputs());
  ahead_.erase(found);
  TORCH_CHECK(!compat::has_hooks(*this), "safe_ops: a hook was put on ", name(),
              " after backward had begun to pass it. Register it earlier.");
  return gradients;
}

}  // namespace safe_ops::autograd
