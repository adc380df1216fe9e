#include "packed.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gather.h>
#include <ATen/ops/zeros.h>

#include "../launch/launch.h"
#include "../saved/direct.h"

namespace safe_ops::recompute {
namespace {

// A product with this number gathers the low bits of a word's eight bytes in its top byte.
constexpr int64_t kGather = 0x0102040810204080;

constexpr int64_t kMostParts = 8, kSmallestPart = 1 << 12;  // elements

constexpr int64_t kLargestPlane = INT32_MAX / 2;

using saved::flat;

bool has_bit_programs(const Layout& layout) {
  return is_loadable(layout.scalar_type()) && has_programs(layout.device(), layout.sizes().size());
}

// Its ingredient is laid out as a mask.
class Bits final : public Recipe {
 public:
  Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const override {
    const Tensor values = layout.empty();
    if (has_bit_programs(layout)) {
      ProgramWriter program(layout);
      program.store(formula(program, program.load(inputs[0]), layout), values);
      program.run();
    } else {
      const Tensor bytes =
          inputs[0].unsqueeze(1).bitwise_right_shift(at::arange(8, inputs[0].options())).bitwise_and_(1);
      flat(values, layout.numel(), layout.scalar_type()).copy_(flat(bytes, layout.numel(), at::kByte));
    }
    return values;
  }

  std::string name() const override { return "unpacking bits"; }
  bool has_formula(const Layout& layout) const override { return is_loadable(layout.scalar_type()); }

  Symbol formula(ProgramWriter& program, c10::ArrayRef<Symbol> inputs, const Layout& layout) const override {
    return program.as_bits(inputs[0], layout);
  }
};

// See math/windows.h.
class WindowIndices final : public Recipe {
 public:
  explicit WindowIndices(c10::ArrayRef<Window> window) : window_(window) {}

  Tensor encode(const Tensor& indices) const {
    const Tensor codes = at::empty_like(indices, at::kByte);
    if (with_kernel(indices, codes, /*encodes=*/true)) return codes;
    in_parts(indices, codes, [&](const Tensor& from, const Tensor& corner) {
      const Tensor offsets = from.to(at::kInt).sub_(corner);
      for (const auto& [wide, narrow] : radices()) offsets.sub_(offsets.div(wide, "trunc"), wide - narrow);
      return offsets.add_(1).masked_fill_(from.eq(0), 0);
    });
    return codes;
  }

  Tensor run(std::vector<Tensor>& inputs, const Layout& layout) const override {
    const Tensor indices = layout.empty();
    if (with_kernel(indices, inputs[0], /*encodes=*/false)) return indices;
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
  bool with_kernel(const Tensor& indices, const Tensor& codes, bool encodes) const {
    const auto steps = radices();
    const int64_t first = indices.dim() - window_.size();
    WindowCodes call;
    if (window_.size() == 3) call.depth = window_[0];
    call.height = window_.end()[-2], call.width = window_.back();
    for (size_t i = 0; i < steps.size(); ++i) call.radices[i] = {int(steps[i].first), int(steps[i].second)};
    // The channels lie either inside the windows or outside them.
    call.inner = indices.is_contiguous() ? 1 : indices.size(first - 1);
    call.outer = indices.numel() / call.numel();
    int64_t largest_offset = window_[0].span();
    for (size_t d = 1; d < window_.size(); ++d) largest_offset *= window_[d].input;
    const bool is_in_order = indices.is_contiguous() || indices.movedim(first - 1, -1).is_contiguous();
    if (!is_in_order || largest_offset > WindowCodes::kLargestOffset || codes.strides() != indices.strides() ||
        !has_programs(indices.device(), 1))
      return false;
    call.encodes = encodes;
    call.indices = static_cast<int64_t*>(encodes ? const_cast<void*>(address(indices)) : mutable_address(indices));
    call.codes = static_cast<uint8_t*>(encodes ? mutable_address(codes) : const_cast<void*>(address(codes)));
    Launch(indices.device()).code_windows(call);
    return true;
  }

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
      found.emplace_back(inner * window_[d].input, inner * window_[d].span());
      inner *= window_[d].span();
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

  Windows window_;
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
  Tensor bits;
  if (const Layout layout = Layout::like(tensor); has_bit_programs(layout)) {
    ProgramWriter program(layout);
    bits = program.store_bits(program.load(tensor));
    program.run();
  } else {
    const Tensor words = at::zeros(mask_bytes(count), tensor.options().dtype(at::kLong));
    flat(words, count, at::kByte).copy_(flat(tensor, count, tensor.scalar_type()));
    bits = words.mul_(kGather).bitwise_right_shift_(56).bitwise_and_(255).to(at::kByte);
  }
  return with_ingredient(std::make_shared<Bits>(), std::move(bits), tensor.nbytes() + 2.0 * count);
}

Packed pack_window_indices(const Tensor& indices, c10::ArrayRef<Window> window) {
  double cells = 1, plane = 1;
  for (const Window& side : window) {
    if (&side != window.begin() && side.span() > side.input) return {};  // a digit would overflow
    cells *= side.span();
    plane *= side.input + side.span();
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
