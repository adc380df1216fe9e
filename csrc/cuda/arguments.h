// What the host tells a kernel: its traits when it is compiled, and its call and plan when it is launched.
#pragma once

#include "../backend.h"

namespace safe_ops::cuda {

// A kernel does what its traits name and nothing else, so it spends no register or instruction on the rest.
//
//   General         The call is unaligned, ends inside a pack or needs 64-bit indices. Such calls are rare, so one
//                   kernel serves them all: of the traits below it heeds only Planes, and tests for the others.
//   Planes          All lanes of a pack belong to one channel.
//   Columns         They belong to consecutive channels.
//   SameChannels    A thread's packs have the same channels lane by lane, so it loads its constants once.
//   Chain           There are several stages. The traits below are those of any stage, and each stage is tested.
//   Normalizes, Adds, ActivatesFirst, Masks   The call has constants, a residual, that flag, or a mask.
//   ReadsInput, Trains, WritesInput, WritesResidual   Backward needs x, goes through the statistics, or has dx or
//                   dresidual to write.
//
// Each row of the table of activations is a trait too.
#define SAFE_OPS_TRAITS(ROW) \
  ROW(General, )             \
  ROW(Planes, )              \
  ROW(Columns, )             \
  ROW(SameChannels, )        \
  ROW(Chain, )               \
  ROW(Normalizes, )          \
  ROW(Adds, )                \
  ROW(ActivatesFirst, ) ROW(Masks, ) ROW(ReadsInput, ) ROW(Trains, ) ROW(WritesInput, ) ROW(WritesResidual, )

#define SAFE_OPS_ROW(name, ...) name,
enum class Trait { SAFE_OPS_ACTIVATIONS_AND_NONE(SAFE_OPS_ROW) SAFE_OPS_TRAITS(SAFE_OPS_ROW) };
#undef SAFE_OPS_ROW

SAFE_OPS_INLINE constexpr Trait trait_of(Act kind) {
  return Trait(int(kind));
}

struct Traits {
  uint32_t bits = 0;

  SAFE_OPS_INLINE constexpr bool has(Trait trait) const { return bits >> int(trait) & 1; }
  SAFE_OPS_INLINE constexpr Traits with(Trait trait, bool present = true) const {
    return {bits | uint32_t(present) << int(trait)};
  }
};

constexpr int kWarp = 32;
constexpr int kSweepThreads = 128, kReduceThreads = 256;

// A thread loads this many packs of a tensor before it uses one: it takes that much in flight to cover DRAM's latency.
constexpr int kPacksInFlight = 4;

// Division by a number that is fixed for a launch. A GPU has no integer divider: `/` is a subroutine of dozens of
// instructions, and this is one multiplication (Granlund and Montgomery's method).
struct Divider {
  int64_t divisor;
  uint64_t multiplier;
  uint32_t narrow_multiplier;  // for 32-bit dividends
  int shift;
};

struct ChannelMap {
  Divider inner, channels;
};

// How an element-wise kernel shares out a tensor. Neighbouring threads take neighbouring packs, and each takes
// kPacksInFlight of them, `stride` packs apart.
struct SweepPlan {
  int64_t numel;
  Divider stride;
  ChannelMap map;
};

struct GradientCall : Backward {
  // For dx in training: the stage's rows of constants, then kOffset and kSlope. The sums fill it if it is given.
  void* table;
};

enum GradientRow { kOffset = kStageRows, kSlope, kGradientRows };

struct StatisticsCall {
  const void* x;
  Shape shape;
  Norm norm;
  double* moments;  // the result if given, in place of the norm's constants
};

// For the kernels of kernels/groups.h.
struct GroupCall {
  Shape shape;
  void* table;         // Real[kGradientRows][planes], or its first kStageRows
  Norm norm;           // of which only the constants are read, unless they are still to be made
  const double* sums;  // the groups' moments, the planes' sums of backward, or null
  void *dweight, *dbias;
};

struct GroupPlan {
  Divider channels, group;
  int64_t groups;
  int team;  // at most a warp
};

// Two sums for one channel, or for a part of one.
struct alignas(16) Pair {
  double first, second;

  SAFE_OPS_INLINE void merge(const Pair& other) {
    first += other.first;
    second += other.second;
  }
};

// In the three plans below, a team is a power of two of consecutive threads in a block, which produce one sum.
// `partials` is null where one block sums a whole channel.

// For long planes. A team sums a slice of the packs that overlap one channel, and ignores the lanes that belong to
// its neighbours. So a 7x7 plane is read a pack at a time, although it starts anywhere.
struct PlanePlan {
  Shape shape;
  ChannelMap map;
  Divider slots;  // the most packs that overlap one plane
  int team;
  int64_t slice_packs, slices;
  Pair* partials;
};

// For channels_last, [N, C] and short planes. Memory is taken as rows that are a whole number both of packs and of the
// channels' period, so each lane of a thread that walks down the rows stays in one channel, whatever C is. A block
// sums a slice of the rows for one tile of columns.
struct ColumnPlan {
  int64_t numel;
  ChannelMap map;
  int64_t width, rows;  // the width is in elements
  Divider tiles, tile_packs;
  int tile_rows, steps;
  Pair* partials;
};

// A team takes the classes of one position. The trait Planes says that they lie side by side. Where they do not, it is
// as a rule a single thread, so that neighbouring threads read neighbouring positions.
struct LossPlan {
  Divider inner;
  int team;
};

// A thread takes one pack of a program's row. If the program has sums, a team takes whole rows, one after the other.
constexpr int kProgramLanes = 8;

struct ProgramPlan {
  Divider packs;  // of a row
  Divider sizes[Program::kMostDims], part_rows;
  int64_t team_rows;
  int team;
};

struct WindowPlan {
  int64_t numel;
  Divider inner, width, height, depth;
};

// A team adds up one channel of `partials`, which is laid out as a tensor of this shape.
struct FinishPlan {
  Shape shape;
  Divider inner;
  int team;
  const Pair* partials;
};

}  // namespace safe_ops::cuda
