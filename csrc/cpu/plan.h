// How a tensor is cut up, and shared out among threads. Included through isa.h.
//
//   Flat     there are no per-channel constants.
//   Planes   each channel comes in runs of `inner` elements, and its constants are broadcast.
//   Columns  the channels change within a vector. The tensor is read as rows of `width` elements, and the
//            constants are laid out as one such row. Narrow rows are joined, so that the vectors of the sums stay full.
//
// Each sample has constants and sums of its own. Planes come as one sample: see Shape::planes_as_channels.
//
// Sums are taken over slices, and the slices combined in order and in double. The slices depend on the shape
// alone, so the number of threads never changes a result.
#pragma once

#include "simd.h"

namespace safe_ops::cpu {
namespace {

enum class Walk { Flat, Planes, Columns };

// When to use the threads.
constexpr int64_t kParallelElements = 1 << 15;  // below this, waking them costs more than it saves
constexpr int64_t kParallelPartials = 4096;     // below this many partial sums, one thread merges them
constexpr int64_t kBandsToBalance = 8;          // with this many for each thread, an uneven split matters little
constexpr int64_t kShareElements = 512;         // a share is a multiple: whole cache lines, of the mask too

// The caches.
constexpr int64_t kLineElements = 16;        // floats in a cache line, which is also the widest vector
constexpr int64_t kBandsInCache = 4;         // x and dy, for this band and the next
constexpr int64_t kPrefetchElements = 1024;  // how far ahead a streaming loop fetches its inputs

// The sums.
constexpr int kSumParts = 4;              // rows or quarters that are read side by side: see Partials
constexpr int64_t kSliceElements = 8192;  // of one channel: few enough to add up in float
constexpr int64_t kSliceRows = 256;       // likewise, for columns
constexpr int64_t kMostSlicePlanes = 64;  // likewise, for short planes

// Planes. The channels of a band lie side by side, in a run that the hardware prefetcher can follow.
constexpr int64_t kLeastPlane = std::max(8, kVectorBytes / 4);  // no vector spans three planes
constexpr int64_t kMaxBand = 64;                                // channels that are summed together
constexpr int64_t kShortestRun = 1024, kLongestRun = 4096;      // elements
constexpr int64_t kWantedBands = 32;

// Columns. Rows are joined until they are kWideRow long, or up to kWidestRow to end on a cache line.
constexpr int64_t kWideRow = 128, kWidestRow = 1024;
constexpr int64_t kRowsWorthJoining = 64;  // with fewer rows, laying out the constants would cost more than it saves
constexpr int64_t kLeastSliceElements = 1 << 16, kLeastSliceRows = 128;  // of a slice that is cut only for the threads
constexpr int64_t kFewSlices = 4, kFewRows = 16;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Some channels of one sample.
struct Channels : Range {
  int64_t sample = 0;
};

// Elements to write. A loop that streams also fetches the inputs that lie `ahead`; in the cache that only slows it.
struct Run : Range {
  int64_t ahead = kPrefetchElements;
};

// Planes: the `rows` of planes, and the part `span` of each plane. Columns: the rows alone.
struct Slice {
  Range rows, span;
};

struct Plan {
  Shape shape;
  Walk walk = Walk::Flat;
  int64_t numel, sample_elements;
  int threads;
  int64_t width = 0;  // the length of a table's row: channels, or columns
  int64_t unit;       // channels that share their statistics, and so are finished together
  int64_t band = 0;   // channels that go through all steps together
  int64_t rows = 0, slice_rows = 0, pieces = 1, slices = 0;  // of each sample

  Plan(const Shape& given, bool has_channels)
      : shape(given.outer == 1 ? given.planes_as_channels() : given),
        numel(shape.numel()),
        sample_elements(numel / shape.samples),
        threads(numel < kParallelElements ? 1 : thread_count()),
        unit(std::max<int64_t>(given.group, 1)) {
    if (!has_channels) return;
    if (shape.inner >= kLeastPlane) {
      walk = Walk::Planes;
      width = shape.channels;
      const int64_t run = std::clamp<int64_t>(shape.channels * shape.inner / kWantedBands, kShortestRun, kLongestRun);
      band = unit;
      // A band is made of whole cache lines, in the 16-bit types too.
      while ((band < kMaxBand && band * shape.inner < run) || band * shape.inner % (2 * kLineElements)) band *= 2;
      rows = shape.outer;
      pieces = ceil_div(shape.inner, kSliceElements);
      slice_rows = std::clamp<int64_t>(kSliceElements / shape.inner, 1, kMostSlicePlanes);
      if (slice_rows > kSumParts) slice_rows -= slice_rows % kSumParts;
    } else {
      walk = Walk::Columns;
      band = shape.channels;
      width = shape.channels * shape.inner;
      const auto is_awkward = [&] { return width < kWideRow || (width % kLineElements && width < kWidestRow); };
      while (width < kLineElements || (width * kRowsWorthJoining <= sample_elements && is_awkward())) width *= 2;
      rows = ceil_div(sample_elements, width);
      const int64_t wanted =
          std::max(ceil_div(rows, kSliceRows), std::min(sample_elements / kLeastSliceElements, rows / kLeastSliceRows));
      // A few wide rows are cut finer, or one thread would sum them all.
      const int64_t few = std::min({kFewSlices / shape.samples, sample_elements / kParallelElements, rows / kFewRows});
      const int64_t count = std::max(wanted, few);
      slice_rows = round_up(ceil_div(rows, count > 1 ? round_up(count, 2) : 1), kSumParts);
    }
    slices = ceil_div(rows, slice_rows) * pieces;
  }

  // Room for a vector and a plane beyond a table's last column. It also keeps rows off each other's cache sets.
  int64_t padded_width() const { return round_up(width, kLineElements) + 3 * kLineElements; }

  // Whether an output would leave the cache before it is read, so that fetching its old contents is wasted.
  // `tensors` is how many the loop reads and writes.
  bool streams(int64_t element_bytes, int tensors) const { return numel * element_bytes * tensors > cached_bytes_; }

  Slice slice(int64_t index) const {
    const int64_t row = index / pieces * slice_rows;
    const int64_t length = round_up(ceil_div(shape.inner, pieces), kLineElements), start = index % pieces * length;
    return {{row, std::min(row + slice_rows, rows)}, {start, std::min(start + length, shape.inner)}};
  }

  // How many values of each channel lie in a slice.
  int64_t count(const Slice& s) const {
    if (walk == Walk::Planes) return s.rows.size() * s.span.size();
    return (std::min(s.rows.end * width, sample_elements) - s.rows.begin * width) / shape.channels;
  }

  // Calls task(range, thread) on all threads, for ranges that together cover [0, count).
  template <class F>
  void parallel(int64_t count, const F& task) const {
    const Task run = [](const void* f, int64_t begin, int64_t end, int thread) {
      (*static_cast<const F*>(f))(Range{begin, end}, thread);
      finish_streaming();
    };
    threads == 1 || count == 1 ? run(&task, 0, count, 0) : run_parallel(count, run, &task);
  }

  // Calls apply(elements) on all threads, for the whole tensor. The runs begin on cache lines, of the mask too.
  template <class Apply>
  void spread(const Apply& apply) const {
    constexpr int64_t size = kShareElements;
    parallel(ceil_div(numel, size), [&](Range r, int) { apply(Run{{r.begin * size, std::min(r.end * size, numel)}}); });
  }

  // Calls f(channels) for all of each sample.
  template <class F>
  void each_sample(const F& f) const {
    for (int64_t n = 0; n < shape.samples; ++n) f(Channels{{0, shape.channels}, n});
  }

  // sum(channels, slice, thread) for all slices, then finish(channels), then apply(elements). Where the threads
  // can share out the bands evenly, each takes a band through all three steps while it is in the cache.
  template <class Sum, class Finish, class Apply>
  void sum_then_apply(bool writes_mask, const Sum& sum, const Finish& finish, const Apply& apply) const {
    const int64_t bands = parts(band), most = walk == Walk::Planes ? std::min(band, kMaxBand) : band;
    const bool even = bands % threads == 0 || bands >= kBandsToBalance * threads;
    const int64_t period = walk == Walk::Planes ? shape.channels * shape.inner : sample_elements;
    if ((walk == Walk::Planes || shape.samples > 1) && even && !(writes_mask && period < numel && period % 8)) {
      parallel(bands, [&](Range share, int thread) {
        for (int64_t b = share.begin; b < share.end; ++b) {
          const Channels channels = part(b, band);
          for (int64_t c = channels.begin; c < channels.end; c += most) {
            const Channels some{{c, std::min(c + most, channels.end)}, channels.sample};
            for (int64_t s = 0; s < slices; ++s) sum(some, s, thread);
          }
          finish(channels);
          each_run(channels, apply);
        }
      });
      return;
    }
    const int64_t count = parts(most), units = parts(unit);
    parallel(slices * count, [&](Range share, int thread) {
      for (int64_t i = share.begin; i < share.end; ++i) sum(part(i % count, most), i / count, thread);
    });
    if (slices * units * unit < kParallelPartials) {
      each_sample(finish);
    } else if (shape.samples > 1) {
      parallel(shape.samples, [&](Range share, int) {
        for (int64_t n = share.begin; n < share.end; ++n) finish(part(n, shape.channels));
      });
    } else {
      parallel(units, [&](Range share, int) { finish(Channels{{share.begin * unit, share.end * unit}}); });
    }
    spread(apply);
  }

 private:
  // The channels of all samples, taken `size` at a time.
  int64_t parts(int64_t size) const { return shape.samples * ceil_div(shape.channels, size); }

  Channels part(int64_t index, int64_t size) const {
    const int64_t each = ceil_div(shape.channels, size), begin = index % each * size;
    return {{begin, std::min(begin + size, shape.channels)}, index / each};
  }

  // Calls apply(elements) for a band. It fetches the next band meanwhile, if there is room for both.
  template <class Apply>
  void each_run(Channels channels, const Apply& apply) const {
    if (walk == Walk::Columns)
      return apply(Run{{channels.sample * sample_elements, (channels.sample + 1) * sample_elements}});
    const int64_t length = band * shape.inner;
    const int64_t ahead =
        shape.outer > 1 || length * kBandsInCache * 4 <= private_cache_bytes() ? length : kPrefetchElements;
    for (int64_t start = 0; start < numel; start += shape.channels * shape.inner) {
      apply(Run{{start + channels.begin * shape.inner, start + channels.end * shape.inner}, ahead});
    }
  }

  int64_t cached_bytes_ = cached_bytes(threads);
};

}  // namespace
}  // namespace safe_ops::cpu
