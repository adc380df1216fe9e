#include "copy.h"

#include <ATen/record_function.h>

#include <atomic>
#include <numeric>

#include "../launch/layout.h"
#include "direct.h"
#include "geometry.h"
#include "streams.h"

namespace safe_ops::saved {
namespace {

constexpr int64_t kWidestElement = 16;  // bytes; a copy starts on a multiple, so that it suits every dtype

std::atomic<int64_t> copied{0};

// Reads through a storage of its own, since a kernel that took a mutable pointer to this one would call back. The
// offset is not added to the pointer, which on Apple's GPUs is the handle of a buffer.
void fill(const Tensor& copy, const Tensor& source, int64_t first_byte, c10::IntArrayRef strides) {
  const c10::Storage& memory = source.storage();
  c10::Storage borrowed({}, memory.nbytes(), c10::DataPtr(const_cast<void*>(memory.data()), source.device()));
  Geometry geometry = Geometry::of(copy);
  geometry.strides = c10::DimVector(strides);
  geometry.offset = first_byte / copy.element_size();
  copy.copy_(geometry.in(std::move(borrowed), c10::VariableVersion(0)));
  copied += copy.nbytes();
}

// A tensor like `original`, with its dtype and its lazy flags, that lies in `memory`.
Tensor view_in(const Tensor& memory, const Tensor& original, c10::IntArrayRef strides, int64_t first_byte) {
  Geometry geometry = Geometry::of(original);
  geometry.strides = c10::DimVector(strides);
  geometry.offset = first_byte / original.element_size();
  return geometry.in(memory);
}

}  // namespace

Extent Extent::of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  const int64_t begin = tensor.storage_offset() * tensor.element_size();
  return {begin, begin + (last + 1) * tensor.element_size()};
}

std::vector<Copy> copy_views(c10::ArrayRef<Tensor> views) {
  const DirectDispatch direct;
  const at::DisableRecordFunctionGuard unrecorded;
  std::vector<Extent> extents;
  for (const Tensor& view : views) extents.push_back(Extent::of(view));
  std::vector<size_t> order(views.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return extents[a].begin < extents[b].begin; });

  std::vector<Copy> copies(views.size());
  for (size_t first = 0, last = 0; first < order.size(); first = last) {
    // The views from `first` to `last` are one run of overlapping extents.
    Extent run = extents[order[first]];
    int64_t wanted = 0;
    for (; last < order.size() && extents[order[last]].begin < run.end; ++last) {
      run.end = std::max(run.end, extents[order[last]].end);
      wanted += views[order[last]].nbytes();
    }
    const bool mostly_gaps = 2 * wanted < run.end - run.begin;
    const int64_t begin = run.begin / kWidestElement * kWidestElement;
    Tensor bytes;
    if (!mostly_gaps) {
      bytes = empty_vector(run.end - begin, at::kByte, views[0].device());
      fill(bytes, views[0], begin, {1});
    }
    for (size_t i = first; i < last; ++i) {
      const Tensor& view = views[order[i]];
      const int64_t first_byte = extents[order[i]].begin;
      if (mostly_gaps) {
        const Tensor dense = Layout::like(view).empty();
        fill(dense, view, first_byte, view.strides());
        copies[order[i]].values = view_in(dense, view, dense.strides(), 0);
      } else {
        copies[order[i]].values = view_in(bytes, view, view.strides(), first_byte - begin);
      }
    }
  }
  for (Copy& copy : copies) copy.stream = current_stream(views[0].device());
  return copies;
}

int64_t bytes_copied() {
  return copied;
}

}  // namespace safe_ops::saved
