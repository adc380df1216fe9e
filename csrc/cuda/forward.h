// Backend::forward: every stage and the mask in one pass. Stages hand over in registers.
#pragma once

#include "stage.h"
#include "sweep.h"

namespace safe_ops::cuda {

// Byte p of `bits` holds the lanes of pack p. Where a pack has fewer than eight, neighbouring threads pool
// theirs, so the whole warp must call this.
template <class D>
SAFE_OPS_DEVICE void store_mask(uint8_t* mask, const Array<Span, kSweepPacks>& spans, uint32_t bits) {
  static_assert(kSweepPacks <= sizeof bits);
  constexpr int sharers = 8 / D::kLanes;
  const int rank = threadIdx.x % sharers;
  bits <<= rank * D::kLanes;
#pragma unroll
  for (int distance = 1; distance < sharers; distance *= 2) bits |= __shfl_xor_sync(kWholeWarp, bits, distance);
#pragma unroll
  for (int p = 0; p < kSweepPacks; ++p) {
    if (rank == 0 && spans[p].count) mask[spans[p].at >> 3] = uint8_t(bits >> 8 * p);
  }
}

// The instance that never normalises needs fewer registers, so more of its threads are resident.
template <class D, bool normalized>
__global__ void __launch_bounds__(kSweepThreads)
    forward_kernel(const __grid_constant__ Forward call, const __grid_constant__ Sweep<D> sweep) {
  using Real = typename D::Real;
  const auto spans = sweep.spans();
  Array<Pack, kSweepPacks> carried = {};  // the residual, then each stage's value
  if (call.residual) {
#pragma unroll
    for (int p = 0; p < kSweepPacks; ++p) carried[p] = load<D>(call.residual, spans[p]);
  }

  uint32_t bits = 0;
#pragma unroll 1
  for (int s = 0; s < call.stage_count; ++s) {
    const Stage& stage = call.stages[s];
    const bool adds = s > 0 || call.residual;
    const Real alpha = s > 0 ? Real(1) : Real(call.alpha);
    Array<Pack, kSweepPacks> x;
#pragma unroll
    for (int p = 0; p < kSweepPacks; ++p) x[p] = load<D>(stage.x, spans[p]);

    Constants<D, kStageRows> k;
    const bool normalizes = normalized && stage.constants;
#pragma unroll
    for (int p = 0; p < kSweepPacks; ++p) {
      if (normalizes && sweep.needs_constants(p)) k.load(stage.constants, sweep.map, spans[p].at);
      auto v = D::unpack(x[p]);
      if (normalizes) normalize<D>(v, k);
      if (adds && !stage.activate_first) add<D>(v, carried[p], alpha);
      bits |= (activate<D>(v, stage.act, call.mask) & first_lanes(spans[p].count)) << 8 * p;
      if (adds && stage.activate_first) add<D>(v, carried[p], alpha);
      carried[p] = D::pack(v);
    }
  }

#pragma unroll
  for (int p = 0; p < kSweepPacks; ++p) store<D>(call.y, spans[p], carried[p]);
  if (call.mask) store_mask<D>(call.mask, spans, bits);
}

template <class D>
void run_forward(const Forward& call, Workspace& workspace) {
  const bool normalized =
      std::any_of(call.stages, call.stages + call.stage_count, [](const Stage& s) { return s.constants; });
  const auto sweep = Sweep<D>::plan(call.shape, normalized);
  const auto kernel = normalized ? forward_kernel<D, true> : forward_kernel<D, false>;
  launch("forward", kernel, sweep.grid(), workspace, call, sweep);
}

}  // namespace safe_ops::cuda
