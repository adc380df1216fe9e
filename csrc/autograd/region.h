// Choosing the element-wise nodes that one program is to stand for. See pointwise.h.
#pragma once

#include "pointwise.h"

namespace safe_ops::autograd {

// How much of the domain a gradient covers. One of any other shape leaves whole, and the engine sums it.
enum class Extent { Whole, Rows, Columns };

class Region {
 public:
  static constexpr size_t kMostMembers = 12;
  static constexpr int kMostReads = 11, kMostOutlets = 4;

  struct Member {
    Pointwise* node;
    Extent extent;
    int source;  // of its gradient; see Outlet
  };

  // The edges from members that lead to one place.
  struct Outlet {
    const torch::autograd::Edge* edge;
    Extent from, to;
    size_t member, index;   // of the first
    int source;             // the same wherever stock would pass on one tensor, and 0 for the region's own gradient
    c10::ScalarType dtype;  // in which stock would have computed it
    int64_t edges = 1;
    bool is_inside = false;

    const torch::autograd::InputMetadata& target() const { return edge->function->input_metadata(edge->input_nr); }
  };

  // The largest that begins at `head`, and that takes no more memory than its nodes would one by one.
  Region(Pointwise& head, const ProgramWriter& program);

  // The place among the outlets of a member's edge, which must be wanted.
  size_t outlet_of(const Member& member, size_t edge) const;
  bool has_shape(c10::SymIntArrayRef sizes, Extent extent) const;

  c10::SmallVector<Member, kMostMembers> members;  // each after those that lead to it
  c10::SmallVector<Outlet, 2 * kMostMembers> outlets;

 private:
  void add(Pointwise& node, Extent extent, int source);
  void take_in(Outlet through);
  Extent extent_of(const torch::autograd::Edge& edge, Extent from) const;
  Extent origin_of(const torch::autograd::Edge& edge, Extent from) const;
  const Outlet* next_way_in() const;
  bool is_next_in_turn(const compat::Node& node) const;
  int count_whole(int first_source) const;
  bool is_within_limits() const;

  const ProgramWriter& program_;
  int reads_ = 0, sources_ = 1, most_made_ = 1;
};

}  // namespace safe_ops::autograd
