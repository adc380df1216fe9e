#include "packed.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gather.h>

#include "../math/integers.h"
#include "../saved/direct.h"

namespace safe_ops::recompute {
namespace {

// A product with this number gathers the low bits of a word's eight bytes in its top byte, and spreads a byte's bits
// over the top bits of eight. The order is reversed both times.
constexpr int64_t kGather = int64_t(0x8040201008040201), kLowBits = 0x0101010101010101;

constexpr int64_t kMostParts = 8, kSmallestPart = 1 << 12;  // elements

constexpr int64_t kLargestPlane = INT32_MAX / 2;

using saved::flat;

class Bits final : public Recipe {
 public:
  Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const override {
    const Tensor words = inputs[0].to(at::kLong).mul_(kGather).bitwise_right_shift_(7).bitwise_and_(kLowBits);
    const Tensor values = layout.empty();
    flat(values, layout.numel(), layout.scalar_type()).copy_(flat(words, layout.numel(), at::kByte));
    return values;
  }

  std::string name() const override { return "unpacking bits"; }
};

// An index counts the cells of a whole plane. Less that of its window's corner, it is an offset whose digits are small
// but whose radices are the plane's sizes. Giving them the window's sizes as radices makes it fit in a byte.
//
// Code 0 is for index 0, which a GPU's kernel gives to a window that has nothing above -inf, wherever that lies.
class WindowIndices final : public Recipe {
 public:
  explicit WindowIndices(c10::ArrayRef<Window> window) : window_(window) {}

  static int64_t span(const Window& side) { return (side.kernel - 1) * side.dilation + 1; }

  Tensor encode(const Tensor& indices) const {
    const Tensor codes = at::empty_like(indices, at::kByte);
    in_parts(indices, codes, [&](const Tensor& from, const Tensor& corner) {
      const Tensor offsets = from.to(at::kInt).sub_(corner);
      for (const auto& [wide, narrow] : radices()) offsets.sub_(offsets.div(wide, "trunc"), wide - narrow);
      return offsets.add_(1).clamp_min_(0);
    });
    return codes;
  }

  Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const override {
    const Tensor indices = layout.empty();
    const Tensor table = at::arange(-1, UINT8_MAX, at::TensorOptions(at::kInt).device(layout.device()));  // of offsets
    const auto all = radices();
    for (auto radix = all.rbegin(); radix != all.rend(); ++radix) {
      table.add_(table.div(radix->second, "trunc"), radix->first - radix->second);
    }
    table.select(0, 0).fill_(-kLargestPlane);
    in_parts(inputs[0], indices, [&](const Tensor& codes, const Tensor& corner) {
      const Tensor places = codes.to(at::kInt);
      const Tensor offsets = table.index_select(0, flat(places, places.numel(), at::kInt));
      return offsets.as_strided(places.sizes(), places.strides()).add_(corner).clamp_min_(0);
    });
    return indices;
  }

  std::string name() const override { return "unpacking indices"; }

 private:
  // The arithmetic takes 8 bytes for each index, as the indices do. So it goes by parts, of about equal size.
  template <class Convert>
  void in_parts(const Tensor& from, const Tensor& to, const Convert& convert) const {
    const int64_t parts = std::clamp<int64_t>(from.numel() / kSmallestPart, 1, kMostParts);
    const auto rank = [&](int64_t d) { return std::pair(std::min(from.size(d), parts), from.stride(d)); };
    int64_t along = 0;
    for (int64_t d = 1; d < from.dim(); ++d) along = rank(d) > rank(along) ? d : along;
    const Tensor corner = corners(from.sizes(), from.device()).expand(from.sizes());
    for (int64_t size = from.size(along), length = round_up(size, parts) / parts, at = 0; at < size; at += length) {
      const auto part = [&](const Tensor& whole) { return whole.slice(along, at, at + length); };
      part(to).copy_(convert(part(from), part(corner)));
    }
  }

  // For each dimension but the innermost, from the inside out, its step before and after it is narrowed.
  c10::SmallVector<std::pair<int64_t, int64_t>, 2> radices() const {
    c10::SmallVector<std::pair<int64_t, int64_t>, 2> found;
    int64_t inner = 1;
    for (size_t d = window_.size() - 1; d > 0; --d) {
      found.emplace_back(inner * window_[d].input, inner * span(window_[d]));
      inner *= span(window_[d]);
    }
    return found;
  }

  Tensor corners(c10::IntArrayRef sizes, c10::Device device) const {
    Tensor found;
    for (size_t d = 0; d < window_.size(); ++d) {
      const Window& side = window_[d];
      const int64_t count = sizes[sizes.size() - window_.size() + d];
      const Tensor starts =
          at::arange(count, at::TensorOptions(at::kInt).device(device)).mul_(side.stride).sub_(side.padding);
      found = found.defined() ? found.mul(side.input).unsqueeze(-1).add(starts) : starts;
    }
    return found;
  }

  c10::SmallVector<Window, 3> window_;
};

class Picked final : public Recipe {
 public:
  explicit Picked(int64_t dims) : dims_(dims) {}

  Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const override {
    const Tensor output = layout.empty();
    const auto planes = [&](const Tensor& tensor) {
      const int64_t cells = c10::multiply_integers(tensor.sizes().slice(tensor.dim() - dims_));
      return tensor.view({-1, cells});
    };
    Tensor picked = planes(output);
    at::gather_out(picked, planes(inputs[0]), 1, planes(inputs[1]));
    return output;
  }

  std::string name() const override { return "picking the maxima"; }

 private:
  int64_t dims_;
};

Packed with_ingredient(std::shared_ptr<Recipe> recipe, Tensor bits, double moved) {
  recipe->ingredients.push_back(Ingredient::owned(bits));
  recipe->work.moved = moved;
  return {std::move(recipe), std::move(bits)};
}

}  // namespace

Packed pack_zeros_and_ones(const Tensor& tensor) {
  const saved::DirectDispatch direct;
  const int64_t count = tensor.numel();
  const Tensor words = empty_vector(round_up(count, 8) / 8, at::kLong, tensor.device());
  if (count % 8) words.select(0, -1).zero_();
  flat(words, count, at::kByte).copy_(flat(tensor, count, tensor.scalar_type()));
  Tensor bits = words.mul_(kGather).bitwise_right_shift_(56).bitwise_and_(255).to(at::kByte);
  return with_ingredient(std::make_shared<Bits>(), std::move(bits), tensor.nbytes() + 2.0 * count);
}

Packed pack_window_indices(const Tensor& indices, c10::ArrayRef<Window> window) {
  double cells = 1, plane = 1;
  for (const Window& side : window) {
    if (&side != window.begin() && WindowIndices::span(side) > side.input) return {};  // a digit would overflow
    cells *= WindowIndices::span(side);
    plane *= side.input + WindowIndices::span(side);
  }
  if (cells > UINT8_MAX || plane > kLargestPlane) return {};
  const saved::DirectDispatch direct;
  auto recipe = std::make_shared<WindowIndices>(window);
  Tensor codes = recipe->encode(indices);
  return with_ingredient(std::move(recipe), std::move(codes), 4.0 * indices.nbytes());
}

std::shared_ptr<Recipe> pick_by_indices(const Tensor& input, const Tensor& indices, int64_t dims) {
  auto recipe = std::make_shared<Picked>(dims);
  recipe->ingredients = {Ingredient::of(input, /*borrowed=*/0), Ingredient::of(indices, /*borrowed=*/0)};
  recipe->work.moved = double(input.nbytes() + indices.nbytes() + indices.numel() * input.element_size());
  return recipe;
}

}  // namespace safe_ops::recompute
