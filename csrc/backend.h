// What a back end computes. This header and the kernels behind it know nothing of PyTorch.
//
// But for a program's, all tensors of one call are dense, non-empty, and share one dtype and one order in memory. A
// pointer is aligned to its element and no further. "Real" is the type of the arithmetic and of all per-channel state:
// double for Dtype::Double, float otherwise.
#pragma once

#include "math/activations.h"
#include "math/integers.h"
#include "math/program.h"
#include "math/windows.h"

namespace safe_ops {

enum class Dtype { Float, Double, BFloat16, Half };

// Memory as a contiguous [samples, outer, channels, inner] array. A call with no constants reads only numel().
//
// BatchNorm takes the whole batch as one sample: NCHW is {N, C, H*W}, and channels_last and [N, C] have inner == 1.
// GroupNorm and InstanceNorm have statistics for each run of `group` channels in each sample: NCHW is
// {1, C, H*W, N, group}, and channels_last is {H*W, C, 1, N, group}.
struct Shape {
  int64_t outer = 1, channels = 1, inner = 1, samples = 1;
  int64_t group = 0;  // 0 for BatchNorm

  SAFE_OPS_INLINE int64_t numel() const { return samples * outer * channels * inner; }
  SAFE_OPS_INLINE int64_t per_channel() const { return outer * inner; }
  SAFE_OPS_INLINE int64_t groups() const { return samples * channels / group; }

  // These two are for outer == 1, where the samples' channels or their groups can pass for the channels of one sample.
  SAFE_OPS_INLINE Shape planes_as_channels() const { return {1, samples * channels, inner}; }
  SAFE_OPS_INLINE Shape groups_as_channels() const { return {1, groups(), group * inner}; }
};

// Bit e % 8 of byte e / 8 belongs to element e in memory order. A mask is 4-byte aligned, and padded so that
// four bytes can be read at any element's byte.
SAFE_OPS_INLINE constexpr int64_t mask_bytes(int64_t numel) {
  return round_up(numel, 32) / 8 + 4;
}

// The rows of BatchNorm's constants, a Real[kConstantRows][channels] array. It normalises as
// (x - mean) * scale + shift: folding the mean into the shift would cancel badly when the mean is large.
enum ConstantRow { kMean, kScale, kShift, kInvStd, kWeight, kConstantRows };
constexpr int kStageRows = kShift + 1;  // those that normalising reads

// With groups, the constants are Real[channels] of weights, as many biases, and then Real[kGroupRows][groups].
// kGroupLost is what rounding took from the mean.
enum GroupRow { kGroupMean, kGroupLost, kGroupInvStd, kGroupVariance, kGroupRows };

SAFE_OPS_INLINE int64_t constant_count(const Shape& shape) {
  return shape.group ? 2 * shape.channels + kGroupRows * shape.groups() : kConstantRows * shape.channels;
}

// act(normalise(x) + alpha * residual), or act(normalise(x)) + alpha * residual with `activate_first`.
// The value is rounded to the dtype after each step, so it has the same bits whether or not steps are fused.
struct Stage {
  const void* x = nullptr;
  const void* constants = nullptr;  // null: x is taken as it is
  Activation act;
  bool activate_first = false;
};

constexpr int kMaxStages = 8;

// y = the last stage's value. Each stage after the first takes the one before it as its residual (alpha 1).
// With one stage, y may be x or the residual; with more it is neither.
struct Forward {
  Dtype dtype = Dtype::Float;
  Shape shape;
  Stage stages[kMaxStages];
  int stage_count = 1;
  const void* residual = nullptr;  // of the first stage, or null
  double alpha = 1;
  void* y = nullptr;
  uint8_t* mask = nullptr;  // written if given; only with one stage whose activation has_mask
};

// How a norm gets its constants. Any of the four arrays of Real may be null, but the running statistics
// come as a pair, and are there when not training. With groups, it is training and has no running statistics.
struct Norm {
  const void* weight = nullptr;
  const void* bias = nullptr;
  void* running_mean = nullptr;
  void* running_var = nullptr;
  bool training = true;  // use the batch's statistics, and update the running ones
  double momentum = 0.1;
  double eps = 1e-5;
  const double* moments = nullptr;  // stands in for the batch's own: see Backend::moments
  void* constants = nullptr;        // the result
};

// The gradient of one Stage (never `activate_first`; alpha 1). With g = dy * act'(...), rounded to the dtype:
//   dresidual = g,  dbias = sum(g),  dweight = sum(g * (x - mean)) * invstd,  dx = the norm's gradient of g.
// With no constants, dx = g and there is no other output. Any output may be null. None overlaps an input.
struct Backward {
  Dtype dtype = Dtype::Float;
  Shape shape;
  const void* dy = nullptr;
  Stage stage;  // x is null where nothing needs it: act' is known, and neither dweight nor training is set
  const uint8_t* mask = nullptr;   // gives act'; without it the activation's input is computed again
  const void* residual = nullptr;  // needed only for that
  bool training = false;           // the statistics depended on x
  void* dx = nullptr;
  void* dresidual = nullptr;
  void* dweight = nullptr;  // Real[channels]
  void* dbias = nullptr;    // Real[channels]
  // For BatchNorm over several processes: [sum(g) by channel, sum(g * (x - mean)) by channel, values per
  // channel]. One call writes this process's `sums`; a second reads their `totals` and gives dx alone.
  double* sums = nullptr;
  const double* totals = nullptr;
};

// Cross-entropy over the channels, at each of the outer * inner positions. With `dx`, the call gives the gradient.
struct Loss {
  Dtype dtype = Dtype::Float;
  Shape shape;
  const void* x = nullptr;
  const int64_t* targets = nullptr;
  const void* weights = nullptr;       // Real[channels], or null
  const void* total_weight = nullptr;  // their sum, if there are both weights and smoothing
  int64_t ignored = 0;
  double smoothing = 0;
  // Real[kLossRows][positions]. The gradient reads those before kLoss, or with null takes x for log-probabilities.
  void* rows = nullptr;
  const void* dy = nullptr;  // Real[positions], or one Real
  int64_t dy_stride = 0;
  void* dx = nullptr;  // it may be x
};

// The first two are kept apart because their sum would round badly for large logits. A mean divides by the shares.
enum LossRow { kLargest, kLogSum, kLoss, kShare, kLossRows };

// Over the last two dimensions of a contiguous [planes, height, width] array.
struct MaxPool {
  Dtype dtype = Dtype::Float;
  int64_t planes = 1;
  Window height, width;
  const void* x = nullptr;
  void* y = nullptr;
  int64_t* indices = nullptr;
};

// Linear, over the last three dimensions of a contiguous [planes, depth, height, width] array.
struct Upsample {
  struct Tap {
    int64_t cells[2];
    double weights[2];
  };

  struct Axis {
    int64_t input = 1, output = 1;
    const Tap* taps = nullptr;  // one for each output; the depth may have none
  };

  Dtype dtype = Dtype::Float;
  int64_t planes = 1;
  Axis axes[3];
  const void* x = nullptr;
  void* y = nullptr;
};

constexpr int kScratchAlignment = 64;

// Scratch memory on the tensors' device. It lasts for the work that one call queues.
struct Workspace {
  virtual void* allocate(size_t bytes) = 0;
  void* stream = nullptr;  // the current stream, where the device has streams

 protected:
  ~Workspace() = default;
};

template <class T>
T* allocate(Workspace& workspace, int64_t count) {
  return static_cast<T*>(workspace.allocate(count * sizeof(T)));
}

// Results depend on the arguments alone, never on timing or the number of threads.
struct Backend {
  virtual const char* name() const = 0;
  // Whether a shape with groups may be channels_last. On a GPU, stock's result never is.
  virtual bool takes_groups_last() const { return true; }
  virtual void forward(const Forward& call, Workspace& workspace) const = 0;
  // Fills norm.constants from the x of the call's one stage, then runs the call, whose stage points to them.
  virtual void normalize(const Forward& call, const Norm& norm, Workspace& workspace) const = 0;
  virtual void backward(const Backward& call, Workspace& workspace) const = 0;
  // out = [mean by channel, sum of squared deviations by channel, values per channel]
  virtual void moments(Dtype dtype, Shape shape, const void* x, double* out, Workspace& workspace) const = 0;
  virtual void loss(const Loss& call, Workspace& workspace) const = 0;
  virtual void program(const Program& call, Workspace& workspace) const = 0;
  virtual void code_windows(const WindowCodes& call, Workspace& workspace) const = 0;
  // These two are false if it has no such kernel, because stock's is as good.
  virtual bool max_pool(const MaxPool&, Workspace&) const { return false; }
  virtual bool upsample(const Upsample&, Workspace&) const { return false; }

 protected:
  ~Backend() = default;
};

}  // namespace safe_ops
