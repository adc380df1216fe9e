// Backend::forward: every stage and the mask in one pass. Stages hand over in registers.
#pragma once

#include "stage.h"
#include "sweep.h"

namespace safe_ops::cuda {

struct ForwardSweep : Sweep<Forward> {
  SAFE_OPS_INLINE static void run(const Call& call, const Plan& plan) {
    const Spans spans = spans_of(plan);
    Array<Pack, kPacksInFlight> carried = {};  // the residual, then each stage's value
    if (has<Trait::Adds>(call.residual)) {
#pragma unroll
      for (int p = 0; p < kPacksInFlight; ++p) carried[p] = load(call.residual, spans[p]);
    }

    uint32_t bits = 0;
#pragma unroll 1
    for (int s = 0; s < (kManyStages ? call.stage_count : 1); ++s) {
      const Stage& stage = call.stages[s];
      const bool normalizes = has<Trait::Normalizes>(stage.constants), adds = has<Trait::Adds>(s > 0 || call.residual);
      const bool activates_first = has<Trait::ActivatesFirst>(stage.activate_first);
      const Real alpha = s > 0 ? Real(1) : Real(call.alpha);
      Array<Pack, kPacksInFlight> x;
#pragma unroll
      for (int p = 0; p < kPacksInFlight; ++p) x[p] = load(stage.x, spans[p]);

      Constants<kStageRows> k;
#pragma unroll
      for (int p = 0; p < kPacksInFlight; ++p) {
        if (normalizes && needs_constants(p)) k.load(stage.constants, plan.map, spans[p].at);
        Value v(unpack(x[p]));
        if (normalizes) v.normalize(k);
        if (adds && !activates_first) v.add(carried[p], alpha);
        bits |= (v.activate(stage.act) & first_lanes(spans[p].count)) << 8 * p;
        if (adds && activates_first) v.add(carried[p], alpha);
        carried[p] = v.packed();
      }
    }

#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) store(call.y, spans[p], carried[p]);
    if (has<Trait::Masks>(call.mask)) store_mask(call.mask, spans, bits);
  }

 private:
  // Byte p of `bits` holds the lanes of pack p. Where a pack has fewer than eight, neighbouring threads pool theirs, so
  // the whole warp must call this.
  SAFE_OPS_INLINE static void store_mask(uint8_t* mask, const Spans& spans, uint32_t bits) {
    static_assert(kPacksInFlight <= sizeof bits);
    constexpr int sharers = 8 / kLanes;
    const int rank = threadIdx.x % sharers;
    bits <<= rank * kLanes;
#pragma unroll
    for (int distance = 1; distance < sharers; distance *= 2) bits |= __shfl_xor_sync(kWholeWarp, bits, distance);
#pragma unroll
    for (int p = 0; p < kPacksInFlight; ++p) {
      if (rank == 0 && spans[p].count) mask[spans[p].at >> 3] = uint8_t(bits >> 8 * p);
    }
  }
};

}  // namespace safe_ops::cuda
