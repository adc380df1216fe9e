// Backend::backward: the sums for each channel, and the pass that writes dx and dresidual.
#pragma once

#include "../../math/channel.h"
#include "reduce.h"
#include "stage.h"
#include "sweep.h"

namespace safe_ops::cuda {

// sum(g) and sum(g * (x - mean)).
struct Gradients {
  using Call = GradientCall;
  using Input = GradientInput;
  // A derivative on eight lanes needs the registers of the other packs.
  static constexpr int kBatch =
      kPacksInFlight / (kLanes == 8 && !kMayHave<Trait::Masks> && !kMayHave<Trait::None> ? 2 : 1);

  struct Partial {
    Real sum, dot;

    SAFE_OPS_INLINE void merge(const Partial& other) {
      sum += other.sum;
      dot += other.dot;
    }
  };

  SAFE_OPS_INLINE static Input read(const Call& call, Span span) { return Input::read(call, span, call.stage.x); }

  template <int width>
  class Tally {
   public:
    SAFE_OPS_INLINE Tally(const Call& call, const ChannelMap& map, Index at) { k_.load(call.stage.constants, map, at); }

    SAFE_OPS_INLINE void add(const Call& call, const Input& input, const Visit& visit, bool) {
      const Lanes x = unpack(input.x), g = input.gate(call, visit.span, x, k_);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        Partial& partial = partials_[width == 1 ? 0 : i];
        if (has_lane(visit.lanes, i)) partial = {partial.sum + g[i], D::fma(g[i], x[i] - k_(kMean, i), partial.dot)};
      }
    }

    SAFE_OPS_INLINE void settle() {}
    SAFE_OPS_INLINE Partial partial(int s) const { return partials_[s]; }

   private:
    Constants<kStageRows, width> k_;
    Array<Partial, width> partials_ = {};
  };

  SAFE_OPS_INLINE static Pair widen(const Call&, Index, const Partial& partial) { return {partial.sum, partial.dot}; }

  SAFE_OPS_INLINE static void finish(const Call& call, int64_t channel, const Pair& total) {
    if (!call.totals) math::store_sums<Real>(call, channel, total.first, total.second);
    if (!call.table) return;
    const int64_t channels = call.shape.channels;
    const Real* constants = static_cast<const Real*>(call.stage.constants) + channel;
    Real* column = static_cast<Real*>(call.table) + channel;
    for (int row = 0; row < kStageRows; ++row) column[row * channels] = constants[row * channels];
    math::input_gradient_terms<Real>(call, channel, total.first, total.second, column[kOffset * channels],
                                     column[kSlope * channels]);
  }
};

using PlaneGradients = PlaneSums<Gradients>;
using ColumnGradients = ColumnSums<Gradients>;
using FinishGradients = FinishSums<Gradients>;

struct BackwardSweep : Sweep<GradientCall> {
  SAFE_OPS_INLINE static void run(const Call& call, const Plan& plan) {
    const bool normalizes = has<Trait::Normalizes>(call.stage.constants), trains = has<Trait::Trains>(call.table);
    const Spans spans = spans_of(plan);
    Array<GradientInput, kPacksInFlight> inputs;
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      inputs[p] = GradientInput::read(call, spans[p], trains || recomputes_input(call));
    }

    // With no table, the stage's own constants stand in, and the two rows after the stage's go unused.
    static_assert(int(kGradientRows) <= int(kConstantRows));
    Constants<kGradientRows> k;
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      if (normalizes && needs_constants(p)) k.load(trains ? call.table : call.stage.constants, plan.map, spans[p].at);
      const Lanes x = unpack(inputs[p].x);
      Lanes g = inputs[p].gate(call, spans[p], x, k);
      if (has<Trait::WritesResidual>(call.dresidual)) store(call.dresidual, spans[p], pack(g));
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        if (trains) {
          g[i] = Linear::input_gradient(g[i], x[i], k(kMean, i), k(kScale, i), k(kOffset, i), k(kSlope, i));
        } else if (normalizes) {
          g[i] *= k(kScale, i);
        }
      }
      if (has<Trait::WritesInput>(call.dx)) store(call.dx, spans[p], pack(g));
    }
  }
};

}  // namespace safe_ops::cuda
