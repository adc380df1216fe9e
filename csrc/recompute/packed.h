// Recipes that read a tensor kept in fewer bits. Each takes one kernel each way, or else, on a device that has none of
// ours, several of stock's.
#pragma once

#include "recipe.h"

namespace safe_ops::recompute {

// Hold `bits` until the recipe has been offered.
struct Packed {
  std::shared_ptr<Recipe> recipe;
  Tensor bits;
};

// One bit for each element of a tensor that fills its storage with zeros and ones.
Packed pack_zeros_and_ones(const Tensor& tensor);

// One byte for each of max-pooling's indices, which says where in its window it lies. There is no recipe if a window
// is too large for that.
Packed pack_window_indices(const Tensor& indices, c10::ArrayRef<Window> window);

// Picks max-pooling's output from its contiguous input, by the indices over the last `dims` dimensions.
std::shared_ptr<Recipe> pick_by_indices(const Tensor& input, const Tensor& indices, int64_t dims);

}  // namespace safe_ops::recompute
