// What the checks share: random inputs, shapes, and comparisons that throw when they fail.
#pragma once

#include <random>
#include <sstream>
#include <stdexcept>
#include <string>

#include "reference.h"

// Every row of the table. One parameter is a slope, and two are bounds.
#define SAFE_OPS_ROW(kind, name, count, ...) {Act::kind, count == 1 ? 0.1 : -0.5, count == 2 ? 1.5 : 0},
inline const Activation kActivations[] = {SAFE_OPS_ACTIVATIONS_AND_NONE(SAFE_OPS_ROW)};
#undef SAFE_OPS_ROW

// Each is here for a path through the plans or the kernels.
inline const Shape kShapes[] = {
    {2, 1, 1},    {3, 5, 1},    {1, 3, 2},     // less than a pack, or little more
    {67, 3, 1},   {41, 7, 1},   {50, 12, 1},   // rows that are no whole number of packs
    {70, 64, 1},  {9, 136, 1},  {3, 1001, 1},  // constants as vectors; a last tile that is part empty
    {2300, 8, 1}, {1500, 3, 1},                // several slices; constants loaded once
    {33, 6, 4},   {19, 5, 9},   {7, 3, 25},    // short planes
    {5, 6, 49},   {90, 3, 49},  {3, 5, 196},   // planes that start inside a pack
    {40, 2, 64},  {1, 2, 8200}, {2, 513, 33},  // whole packs; one image; channels left whole
    {8, 6, 49},   {12, 8, 196}, {16, 24, 8},
    {48, 5, 9},   {600, 6, 1},                // the tensor is whole packs, whatever its planes are
    {1, 3, 4096}, {2, 9, 72},   {2, 160, 1},  // constants loaded once within a plane, or for each pack
    {777, 1, 3},                              // one channel
};

struct Harness {
  const Backend& backend;
  const Format format, real;
  Scratch scratch;
  std::string context;
  std::mt19937 generator{1};
  int64_t comparisons = 0;
  bool is_aligned = true;  // in the whole of this case, which lets it reach a specialised kernel

  Harness(const Backend& backend, const Format& format)
      : backend(backend), format(format), real(format.bytes == 8 ? kFloat64 : kFloat32) {}

  void begin(const Shape& shape, const Activation& act = {}) {
    scratch.blocks.clear();
    is_aligned = generator() % 3;
    context = "[" + std::to_string(shape.outer) + ", " + std::to_string(shape.channels) + ", " +
              std::to_string(shape.inner) + "], activation " + std::to_string(int(act.kind));
  }

  bool coin() { return generator() >> 8 & 1; }

  // In elements. Each tensor of a call gets its own, so aligned and unaligned ones meet.
  int offset() { return is_aligned || coin() ? 0 : 1 + int(generator() % 7); }

  Values normal(const Format& as, int64_t size, double mean = 0, double deviation = 1) {
    std::normal_distribution<double> distribution(mean, deviation);
    Values values(size);
    for (double& value : values) value = as.round(distribution(generator));
    return values;
  }

  Tensor tensor(const Values& values) { return {format, values, offset()}; }
  Tensor output(const Shape& shape) { return {format, shape.numel(), offset()}; }

  Forward call_for(const Shape& shape, const Stage& stage, void* y) const {
    Forward call;
    call.dtype = format.dtype, call.shape = shape, call.stages[0] = stage, call.y = y;
    return call;
  }

  void require(bool condition, const char* what, int64_t index = 0) {
    ++comparisons;
    if (!condition) throw std::runtime_error(std::string(what) + " is wrong at " + std::to_string(index));
  }

  void near(const char* what, int64_t index, double actual, double expected, double tolerance) {
    const bool close = std::isfinite(expected) ? std::fabs(actual - expected) <= tolerance
                                               : actual == expected || (std::isnan(actual) && std::isnan(expected));
    if (close) return require(true, what);
    std::ostringstream message;
    message.precision(17);
    message << what << " (got " << actual << ", expected " << expected << " within " << tolerance << ")";
    require(false, message.str().c_str(), index);
  }

  // The error allowed for arithmetic in Real on terms of this size, and for one rounding to the dtype.
  double arithmetic(double size) const { return 8 * real.epsilon() * size; }
  double rounding(double value) const { return format.epsilon() * std::fabs(value) + format.smallest(); }
};

void check_forward(Harness& h);
void check_special_values(Harness& h);
void check_chains(Harness& h);
void check_normalize(Harness& h);
void check_stability(Harness& h);
void check_backward(Harness& h);
void check_flat_backward(Harness& h);
void check_determinism(Harness& h);
void check_launches(Harness& h);
void check_huge(Harness& h);
