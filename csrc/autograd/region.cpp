#include "region.h"

#include <bitset>

namespace safe_ops::autograd {
namespace {

using torch::autograd::Edge;

// Between two members, a weight may be cast and shifted.
constexpr uint64_t kLongestStride = 3;

c10::SymIntArrayRef shape_at(const Edge& edge) {
  return edge.function->input_metadata(edge.input_nr).shape_as_dim_vector();
}

}  // namespace

// The engine runs the latest node first. One that is taken out of its turn has its gradients wait for the nodes in
// between, so they must be no more than would wait on stock. Those nodes' hooks may also bring its weights back.
Region::Region(Pointwise& head, const ProgramWriter& program) : program_(program) {
  add(head, Extent::Whole, /*source=*/0);
  c10::SmallVector<Outlet, kMostMembers> ways;
  size_t best = 0;
  int waiting = count_whole(0);
  bool is_in_turn = true;
  for (const Outlet* way; members.size() < kMostMembers && (way = next_way_in());) {
    const auto& node = static_cast<const Pointwise&>(*way->edge->function);
    is_in_turn = is_in_turn && is_next_in_turn(node);
    if (!is_in_turn && node.reads_parameter()) break;
    take_in(ways.emplace_back(*way));
    if (is_in_turn) waiting = count_whole(0);
    if (count_whole(0) <= waiting && is_within_limits()) best = ways.size();
  }
  if (best == ways.size()) return;
  members.clear(), outlets.clear();
  sources_ = 1;
  add(head, Extent::Whole, /*source=*/0);
  for (size_t i = 0; i < best; ++i) take_in(ways[i]);
}

bool Region::has_shape(c10::SymIntArrayRef sizes, Extent extent) const {
  const auto whole = program_.domain().sizes();
  if (extent == Extent::Columns ? sizes.empty() : sizes.size() != whole.size()) return false;
  for (size_t d = 0; d < sizes.size(); ++d) {
    const bool is_last = d + 1 == sizes.size();
    const bool is_summed = extent != Extent::Whole && is_last == (extent == Extent::Rows);
    if (sizes[d] != (is_summed ? 1 : whole[d + whole.size() - sizes.size()])) return false;
  }
  return true;
}

Extent Region::extent_of(const Edge& edge, Extent from) const {
  const auto sizes = shape_at(edge);
  if (has_shape(sizes, Extent::Whole) || !program_.can_sum()) return Extent::Whole;
  if (from == Extent::Rows || has_shape(sizes, Extent::Rows)) return Extent::Rows;
  return has_shape(sizes, Extent::Columns) ? Extent::Columns : Extent::Whole;
}

// A gradient that is the same along each row can join one that is not, unless that is yet to be summed.
Extent Region::origin_of(const Edge& edge, Extent from) const {
  return from == Extent::Whole || extent_of(edge, from) == Extent::Whole ? Extent::Whole : from;
}

size_t Region::outlet_of(const Member& member, size_t index) const {
  const Edge& edge = member.node->next_edge(index);
  const Extent from = origin_of(edge, member.extent);
  const auto is_it = [&](const Outlet& each) { return *each.edge == edge && each.from == from; };
  return std::find_if(outlets.begin(), outlets.end(), is_it) - outlets.begin();
}

void Region::add(Pointwise& node, Extent extent, int source) {
  const Member& member = members.emplace_back(Member{&node, extent, source});
  const c10::ScalarType dtype = node.input_metadata(0).options().dtype().toScalarType();
  int made = 0;
  for (size_t i = 0; i < node.num_outputs(); ++i) {
    if (!node.wanted(i)) continue;
    const Edge& edge = node.next_edge(i);
    const Extent to = extent_of(edge, extent);
    const bool is_same = node.passes_on(i) && has_shape(shape_at(edge), extent) &&
                         edge.function->input_metadata(edge.input_nr).options().dtype() == dtype;
    made += !is_same;
    if (const size_t place = outlet_of(member, i); place < outlets.size()) {
      Outlet& outlet = outlets[place];
      ++outlet.edges, outlet.source = sources_++, outlet.dtype = c10::promoteTypes(outlet.dtype, dtype);
    } else {
      outlets.push_back(
          {&edge, origin_of(edge, extent), to, members.size() - 1, i, is_same ? source : sources_++, dtype});
    }
  }
  // Stock frees nothing before this node has made its gradients, so there is room for as many.
  if (reads_ == 0 && node.reads() > 0) most_made_ = std::max(made, 1);
  reads_ += node.reads();
}

void Region::take_in(Outlet through) {
  for (Outlet& outlet : outlets) outlet.is_inside = outlet.is_inside || *outlet.edge == *through.edge;
  add(static_cast<Pointwise&>(*through.edge->function), through.to, through.source);
}

// To the latest node that only members lead to.
const Region::Outlet* Region::next_way_in() const {
  const Outlet* best = nullptr;
  for (const Outlet& outlet : outlets) {
    const compat::NodePtr& next = outlet.edge->function;
    if (outlet.is_inside || outlet.to == Extent::Columns) continue;
    if (best && next->sequence_nr() <= best->edge->function->sequence_nr()) continue;
    int64_t edges = 0;
    for (const Outlet& each : outlets) edges += each.edge->function == next ? each.edges : 0;
    const auto* node = runs_unobserved(next, edges) ? dynamic_cast<const Pointwise*>(next.get()) : nullptr;
    if (!node || node->released_ || !node->is_fusable() || next->stream() != members[0].node->stream()) continue;
    if (node->sums_rows() && !has_shape(shape_at(node->next_edge(0)), Extent::Whole)) continue;
    if (has_shape(shape_at(*outlet.edge), outlet.to)) best = &outlet;
  }
  return best;
}

bool Region::is_next_in_turn(const compat::Node& node) const {
  const auto comes_first = [&](const Outlet& each) {
    const compat::Node& other = *each.edge->function;
    return !each.is_inside && each.to == Extent::Whole && other.num_outputs() &&
           other.sequence_nr() > node.sequence_nr();
  };
  return members.back().node->sequence_nr() - node.sequence_nr() <= kLongestStride &&
         std::none_of(outlets.begin(), outlets.end(), comes_first);
}

int Region::count_whole(int first_source) const {
  std::bitset<2 * kMostMembers + 1> sources;
  for (const Outlet& each : outlets) {
    if (!each.is_inside && each.to == Extent::Whole && each.source >= first_source) sources.set(each.source);
  }
  return sources.count();
}

// Stock's gradient of a sum takes no memory, until another is added to it.
bool Region::is_within_limits() const {
  int count = 0;
  for (const Outlet& each : outlets) {
    if (!each.is_inside && each.edges == 1 && members[each.member].node->sums_rows()) return false;
    count += !each.is_inside;
  }
  return reads_ <= kMostReads && count <= kMostOutlets && count_whole(/*first_source=*/1) <= most_made_;
}

}  // namespace safe_ops::autograd
