// Backend::upsample. Included through isa.h.
#pragma once

#include "lanes.h"
#include "scratch.h"

namespace safe_ops::cpu {
namespace {

// Each row of the output blends two or four rows of the input, and then stretches that blend.
template <class S>
void run_upsample(const Upsample& call, Workspace& workspace) {
  using Element = typename S::Element;
  using Real = typename S::Real;
  const Upsample::Axis depth = call.axes[0], height = call.axes[1], width = call.axes[2];
  const int64_t rows = call.planes * depth.output * height.output, count = width.output;
  const Plan plan({1, 1, rows * count}, /*has_channels=*/false);
  const int64_t padded = round_up(width.input, S::kLanes);
  const PerThread<Real> scratch(plan, padded + round_up(count, S::kLanes), workspace);
  int* const cells = allocate<int>(workspace, 2 * count);
  Real* const weights = allocate<Real>(workspace, 2 * count);
  for (int64_t w = 0; w < count; ++w) {
    for (int k = 0; k < 2; ++k)
      cells[k * count + w] = width.taps[w].cells[k], weights[k * count + w] = width.taps[w].weights[k];
  }
  plan.parallel(rows, [&](Range share, int thread) {
    Real *const blend = scratch[thread], *const stretched = blend + padded;
    for (int64_t row = share.begin; row < share.end; ++row) {
      const int64_t sheet = row / height.output, plane = sheet / depth.output;
      const Upsample::Tap& up = height.taps[row % height.output];
      const Element* sources[4];
      typename S::V shares[4];
      for (int k = 0; k < (depth.taps ? 4 : 2); ++k) {
        const Upsample::Tap* back = depth.taps ? depth.taps + sheet % depth.output : nullptr;
        const int64_t from = (plane * depth.input + (back ? back->cells[k / 2] : 0)) * height.input + up.cells[k % 2];
        sources[k] = static_cast<const Element*>(call.x) + from * width.input;
        shares[k] = S::splat((back ? back->weights[k / 2] : 1) * up.weights[k % 2]);
      }
      each_vector<S>(0, width.input, width.input, [&](auto lanes) SAFE_OPS_LAMBDA {
        const auto pair = [&](int k) SAFE_OPS_LAMBDA {
          return S::fma(lanes.load(sources[k]), shares[k], lanes.load(sources[k + 1]) * shares[k + 1]);
        };
        write(blend + lanes.at, depth.taps ? pair(0) + pair(2) : pair(0));
      });
#pragma omp simd
      for (int64_t w = 0; w < count; ++w)
        stretched[w] = blend[cells[w]] * weights[w] + blend[cells[count + w]] * weights[count + w];
      const Sink<S> out(static_cast<Element*>(call.y) + row * count);
      each_vector<S>(0, count, count, [&](auto lanes) SAFE_OPS_LAMBDA {
        lanes.store(out, S::pack(read<typename S::V>(stretched + lanes.at)));
      });
    }
  });
}

}  // namespace
}  // namespace safe_ops::cpu
