// Backend::max_pool and Backend::code_windows. Included through isa.h.
#pragma once

#include "choose.h"
#include "lanes.h"
#include "scratch.h"

namespace safe_ops::cpu {
namespace {

// Each lane takes one window. A row of the input is first dealt out by its columns' remainders over the stride, and
// then the same cell of neighbouring windows lies side by side. As in stock's kernel, the first maximum wins, or else
// the last NaN, and a window with nothing above -inf gives its first cell.
template <class S>
void run_max_pool(const MaxPool& call, Workspace& workspace) {
  using Element = typename S::Element;
  using V = typename S::V;
  using Indices = typename S::Condition;
  using Index = std::decay_t<decltype(Indices{}[0])>;
  const Window height = call.height, width = call.width;
  const Plan plan({1, 1, call.planes * height.input * width.input}, /*has_channels=*/false);
  const int64_t padded = round_up(width.output, S::kLanes), hand = padded + width.span() / width.stride + 1;
  const PerThread<Element> dealt(plan, width.stride * hand, workspace);
  const PerThread<typename S::Real> maxima(plan, padded, workspace);
  const PerThread<Index> places(plan, padded, workspace);
  const auto first_inside = [](const Window& side, int64_t place) {
    const int64_t start = side.start(place);
    return start < 0 ? start + round_up(-start, side.dilation) : start;
  };
  Index *const starts = allocate<Index>(workspace, 2 * padded), *const firsts = starts + padded;
  for (int64_t w = 0; w < padded; ++w) starts[w] = width.start(w), firsts[w] = first_inside(width, w);
  const auto lowest = S::pack(S::splat(-INFINITY));

  const auto deal = [&](const Element* from, Element* to, auto stride) SAFE_OPS_LAMBDA {
    for (int64_t phase = 0; phase < stride; ++phase, to += hand) {
      const int64_t shift = phase - width.padding, begin = shift < 0 ? ceil_div(-shift, stride) : 0;
      const int64_t end = std::min(hand, ceil_div(width.input - shift, stride));
#pragma omp simd
      for (int64_t j = begin; j < end; ++j) to[j] = from[j * stride + shift];
    }
  };
  plan.parallel(call.planes * height.output, [&](Range share, int thread) {
    Element* const cells = dealt[thread];
    typename S::Real* const best = maxima[thread];
    Index* const where = places[thread];
    std::fill_n(cells, width.stride * hand, read<Element>(&lowest));
    for (int64_t row = share.begin; row < share.end; ++row) {
      const int64_t h = row % height.output, top = first_inside(height, h);
      for (int64_t w = 0; w < padded; w += S::kLanes) {
        write(best + w, S::splat(-INFINITY));
        write(where + w, read<Indices>(firsts + w) + Index(top * width.input));
      }
      for (int64_t y = top; y < std::min(height.start(h) + height.span(), height.input); y += height.dilation) {
        const Element* from =
            static_cast<const Element*>(call.x) + (row / height.output * height.input + y) * width.input;
        width.stride == 2 ? deal(from, cells, Constant<int64_t(2)>{}) : deal(from, cells, width.stride);
        for (int64_t x = 0, phase = 0, shift = 0; x < width.span(); x += width.dilation, phase += width.dilation) {
          for (; phase >= width.stride; phase -= width.stride) ++shift;
          for (int64_t w = 0; w < padded; w += S::kLanes) {
            const V v = Whole<S>{w}.load(cells + phase * hand + shift), before = read<V>(best + w);
            const Indices wins = (v > before) | (v != v);
            write(best + w, wins ? v : before);
            write(where + w, wins ? read<Indices>(starts + w) + Index(y * width.input + x) : read<Indices>(where + w));
          }
        }
      }
      const Sink<S> out(static_cast<Element*>(call.y) + row * width.output);
      each_vector<S>(0, width.output, width.output,
                     [&](auto lanes) SAFE_OPS_LAMBDA { lanes.store(out, S::pack_exact(read<V>(best + lanes.at))); });
      int64_t* const indices = call.indices + row * width.output;
#pragma omp simd
      for (int64_t w = 0; w < width.output; ++w) indices[w] = where[w];
    }
  });
}

// A run is one row of windows, or a whole plane of them if that is small.
inline void run_window_codes(const WindowCodes& given, Workspace& workspace) {
  constexpr int64_t kLongestRun = 4096;
  const int64_t row = given.width.output * given.inner, plane_rows = given.depth.output * given.height.output;
  const int64_t rows = row * plane_rows <= kLongestRun ? plane_rows : 1, length = rows * row;
  const auto corner_of = [&](int64_t r) {
    return given.corner_of_row(r % plane_rows / given.height.output, r % given.height.output);
  };
  int* const corners = allocate<int>(workspace, length);
  for (int64_t at = 0; at < length; at += given.inner) {
    const int corner = corner_of(at / row) - corner_of(0) + given.width.start(at % row / given.inner);
    std::fill_n(corners + at, given.inner, corner);
  }
  Plan({1, 1, given.numel()}, /*has_channels=*/false).parallel(given.rows() / rows, [&](Range share, int) {
    const WindowCodes call = given;  // which no store can change
    const int* const offsets = corners;
    for (int64_t run = share.begin, count = length; run < share.end; ++run) {
      const int base = corner_of(run * rows);
      int64_t* const indices = call.indices + run * count;
      uint8_t* const codes = call.codes + run * count;
      if (call.encodes) {
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) codes[i] = call.encode(int(indices[i]), base + offsets[i]);
      } else {
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) indices[i] = call.decode(codes[i], base + offsets[i]);
      }
    }
  });
}

}  // namespace
}  // namespace safe_ops::cpu
