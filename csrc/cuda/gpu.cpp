// Chooses the kernels of each call, and launches them.
#include "gpu.h"

#include <utility>

#include "plans.h"

namespace safe_ops::cuda {
namespace {

// What is fixed when a kernel is compiled.
struct Variant {
  Dtype dtype;
  int lanes;
  Traits traits;

  std::string name(const char* kernel) const {
#define SAFE_OPS_ROW(trait, ...) "_" #trait,
    constexpr const char* words[] = {SAFE_OPS_ACTIVATIONS_AND_NONE(SAFE_OPS_ROW) SAFE_OPS_TRAITS(SAFE_OPS_ROW)};
#undef SAFE_OPS_ROW
    constexpr const char* dtypes[] = {"_Float32_", "_Float64_", "_BFloat16_", "_Float16_"};
    std::string name = std::string("safe_ops_") + kernel + dtypes[int(dtype)] + std::to_string(lanes);
    for (size_t i = 0; i < std::size(words); ++i) {
      if (traits.has(Trait(i))) name += words[i];
    }
    return name;
  }
};

// What a call asks of its kernel, whatever its shape.
struct Needed {
  Traits traits;
  uintptr_t address_bits = 0;  // of everything that is moved a pack at a time

  Needed& with(Trait trait, bool present = true) {
    traits = traits.with(trait, present);
    return *this;
  }

  template <class... Pointers>
  Needed& moving(Pointers... pointers) {
    address_bits |= (reinterpret_cast<uintptr_t>(pointers) | ...);
    return *this;
  }

  // `by_channel` says whether the kernel has to know each element's channel.
  Variant variant(Dtype dtype, const Shape& shape, int lanes, bool by_channel) const {
    const bool planes = by_channel && shape.inner % lanes == 0;
    if (address_bits % kPackBytes || is_general_size(shape.numel(), lanes)) {
      return {dtype, lanes, Traits().with(Trait::General).with(Trait::Planes, planes)};
    }
    const bool columns = by_channel && shape.inner == 1 && shape.channels % lanes == 0;
    return {dtype, lanes, traits.with(Trait::Planes, planes).with(Trait::Columns, columns)};
  }
};

int lanes_by_channel(Dtype dtype, const Shape& shape) {
  return lanes_for(dtype, shape.inner % lanes_for(dtype, true) == 0);
}

// What it takes to pass dy through the activation.
Needed gate_of(const Backward& call, bool needs_x) {
  const Act kind = call.stage.act.kind;
  const bool recomputes = !call.mask && kind != Act::None;
  const Act applied = !call.mask ? kind : needs_of(kind) == Needs::SlopeMask ? kSlopeMasked : kZeroMasked;
  return Needed()
      .with(trait_of(applied))
      .with(Trait::Masks, call.mask)
      .with(Trait::Normalizes, call.stage.constants)
      .with(Trait::Adds, recomputes && call.residual)
      .with(Trait::ReadsInput, recomputes || needs_x)
      .moving(call.dy, call.stage.x, call.residual, call.stage.constants);
}

class Gpu final : public Backend {
 public:
  Gpu(const std::string& library, int device, Compiler compile) : driver_(library, device, std::move(compile)) {}

  const char* name() const override { return "cuda"; }

  bool takes_groups_last() const override { return false; }

  void forward(const Forward& call, Workspace& workspace) const override {
    if (call.shape.group) return forward_groups(call, nullptr, nullptr, workspace);
    Needed needed;
    needed.with(Trait::Chain, call.stage_count > 1).with(Trait::Masks, call.mask).moving(call.y, call.residual);
    for (int s = 0; s < call.stage_count; ++s) {
      const Stage& stage = call.stages[s];
      const bool adds = s > 0 || call.residual;
      needed.with(trait_of(stage.act.kind)).with(Trait::Normalizes, stage.constants).with(Trait::Adds, adds);
      needed.with(Trait::ActivatesFirst, adds && stage.activate_first).moving(stage.x, stage.constants);
    }
    sweep("ForwardSweep", call, needed, workspace);
  }

  void normalize(const Forward& call, const Norm& norm, Workspace& workspace) const override {
    if (call.shape.group) {
      double* measured = allocate<double>(workspace, 2 * call.shape.groups() + 1);
      moments(call.dtype, call.shape.groups_as_channels(), call.stages[0].x, measured, workspace);
      return forward_groups(call, &norm, measured, workspace);
    }
    const StatisticsCall statistics = {call.stages[0].x, call.shape, norm, nullptr};
    if (norm.training && !norm.moments) {
      reduce(kStatistics, statistics, call.dtype, Needed().moving(statistics.x), workspace);
    } else {
      finish(kStatistics, statistics, call.dtype, {0, call.shape.channels, 1}, nullptr, workspace);
    }
    forward(call, workspace);
  }

  // A pass that only reads, for the sums where they are needed, and one that writes.
  void backward(const Backward& call, Workspace& workspace) const override {
    if (call.shape.group) return backward_groups(call, workspace);
    const bool trains = call.stage.constants && call.training && call.dx;
    const GradientCall own = {call, trains ? new_table(call.dtype, call.shape, workspace) : nullptr};
    if (!call.totals && (trains || call.dweight || call.dbias || call.sums)) {
      reduce(kGradients, own, call.dtype, gate_of(call, call.stage.x), workspace);
    } else if (trains) {
      finish(kGradients, own, call.dtype, {0, call.shape.channels, 1}, nullptr, workspace);
    }
    write_gradients(own, workspace);
  }

  void moments(Dtype dtype, Shape shape, const void* x, double* out, Workspace& workspace) const override {
    reduce(kStatistics, StatisticsCall{x, shape, {}, out}, dtype, Needed().moving(x), workspace);
  }

  void loss(const Loss& call, Workspace& workspace) const override {
    const int lanes = lanes_for(call.dtype, true);
    const Variant variant = {call.dtype, lanes,
                             Traits().with(Trait::General).with(Trait::Planes, call.shape.inner == 1)};
    const auto planned = plan_loss(call.shape, lanes);
    driver_.launch(variant.name(call.dx ? "LossGradient" : "LossSums"), planned.blocks, kReduceThreads,
                   workspace.stream, &call, &planned.plan);
  }

  void program(const Program& call, Workspace& workspace) const override {
    std::string name = untyped(is_general(call)).name("Fused") + "_0x";
    const auto spell = [&](uint8_t byte) { (name += "0123456789abcdef"[byte >> 4]) += "0123456789abcdef"[byte & 15]; };
    spell(call.dims);
    std::for_each_n(reinterpret_cast<const uint8_t*>(call.code), call.length * sizeof(Instruction), spell);
    const auto planned = plan_program(call);
    driver_.launch(name, planned.blocks, kReduceThreads, workspace.stream, &call, &planned.plan);
  }

  void code_windows(const WindowCodes& call, Workspace& workspace) const override {
    const auto planned = plan_windows(call);
    const std::string name = untyped(is_general_size(call.numel(), 1)).name("CodeWindows");
    driver_.launch(name, planned.blocks, kReduceThreads, workspace.stream, &call, &planned.plan);
  }

 private:
  static Variant untyped(bool general) {
    return {Dtype::Float, lanes_for(Dtype::Float, true), Traits().with(Trait::General, general)};
  }

  struct Reduction {
    const char *planes, *columns, *finish;
  };
  static constexpr Reduction kStatistics = {"PlaneStatistics", "ColumnStatistics", "FinishStatistics"};
  static constexpr Reduction kGradients = {"PlaneGradients", "ColumnGradients", "FinishGradients"};

  static void* new_table(Dtype dtype, const Shape& shape, Workspace& workspace) {
    const size_t real_bytes = std::max<size_t>(element_bytes(dtype), sizeof(float));
    return workspace.allocate(kGradientRows * shape.samples * shape.channels * real_bytes);
  }

  void write_gradients(const GradientCall& call, Workspace& workspace) const {
    if (!call.dx && !call.dresidual) return;
    Needed needed = gate_of(call, call.table).with(Trait::Trains, call.table);
    needed.with(Trait::WritesInput, call.dx).with(Trait::WritesResidual, call.dresidual);
    sweep("BackwardSweep", call, needed.moving(call.dx, call.dresidual), workspace);
  }

  // With groups, BatchNorm's kernels run with a channel for each plane, on a table that is made for the call.
  GroupCall expand(Dtype dtype, const Shape& shape, const void* constants, const Norm* norm, const double* moments,
                   Workspace& workspace) const {
    GroupCall call = {shape, new_table(dtype, shape, workspace), norm ? *norm : Norm(), moments, nullptr, nullptr};
    call.norm.constants = const_cast<void*>(constants);
    launch_groups("GroupTable", call, dtype, plan_groups(shape, shape.samples * shape.channels, 1), workspace);
    return call;
  }

  void forward_groups(Forward call, const Norm* norm, const double* moments, Workspace& workspace) const {
    for (int s = 0; s < call.stage_count; ++s) {
      const void*& constants = call.stages[s].constants;
      if (constants) constants = expand(call.dtype, call.shape, constants, norm, moments, workspace).table;
    }
    call.shape = call.shape.planes_as_channels();
    forward(call, workspace);
  }

  void backward_groups(const Backward& call, Workspace& workspace) const {
    const Shape& shape = call.shape;
    GroupCall groups = expand(call.dtype, shape, call.stage.constants, nullptr, nullptr, workspace);
    GradientCall own = {call, nullptr};
    own.shape = shape.planes_as_channels();
    own.stage.constants = groups.table;
    groups.dweight = std::exchange(own.dweight, nullptr);
    groups.dbias = std::exchange(own.dbias, nullptr);
    if (call.dx || call.dweight || call.dbias) {
      groups.sums = own.sums = allocate<double>(workspace, 2 * own.shape.channels + 1);
      reduce(kGradients, own, call.dtype, gate_of(own, call.stage.x), workspace);
      const auto planned = plan_groups(shape, shape.groups() + shape.channels, std::max(shape.group, shape.samples));
      launch_groups("GroupGradients", groups, call.dtype, planned, workspace);
    }
    own.table = call.dx ? groups.table : nullptr;
    write_gradients(own, workspace);
  }

  void launch_groups(const char* kernel, const GroupCall& call, Dtype dtype, const Planned<GroupPlan>& planned,
                     Workspace& workspace) const {
    const std::string name = Variant{dtype, lanes_for(dtype, true), Traits().with(Trait::General)}.name(kernel);
    driver_.launch(name, planned.blocks, kReduceThreads, workspace.stream, &call, &planned.plan);
  }

  template <class Call>
  void sweep(const char* kernel, const Call& call, Needed needed, Workspace& workspace) const {
    const bool by_channel = needed.traits.has(Trait::Normalizes);
    const int lanes = by_channel ? lanes_by_channel(call.dtype, call.shape) : lanes_for(call.dtype, true);
    const int64_t stride = by_channel ? stride_for_same_channels(call.shape, call.dtype, lanes) : 0;
    const Variant variant = needed.with(Trait::SameChannels, stride).variant(call.dtype, call.shape, lanes, by_channel);
    const auto planned = plan_sweep(call.shape, lanes, stride ? stride : kSweepThreads);
    driver_.launch(variant.name(kernel), planned.blocks, kSweepThreads, workspace.stream, &call, &planned.plan);
  }

  template <class Call>
  void reduce(const Reduction& kernels, const Call& call, Dtype dtype, const Needed& needed,
              Workspace& workspace) const {
    const Shape shape = as_summed(call.shape);
    const auto run = [&](const char* kernel, int lanes, auto planned) {
      Pair*& partials = planned.plan.partials;
      if (planned.partials.per_channel() > 1) partials = allocate<Pair>(workspace, planned.partials.numel());
      const std::string name = needed.variant(dtype, shape, lanes, /*by_channel=*/true).name(kernel);
      driver_.launch(name, planned.blocks, kReduceThreads, workspace.stream, &call, &planned.plan);
      if (partials) finish(kernels, call, dtype, planned.partials, partials, workspace);
    };
    if (has_long_planes(shape, dtype)) {
      const int lanes = lanes_by_channel(dtype, shape);
      run(kernels.planes, lanes, plan_planes(shape, lanes));
    } else {
      const int lanes = lanes_for(dtype, /*share_channel=*/false);
      run(kernels.columns, lanes, plan_columns(shape, lanes));
    }
  }

  template <class Call>
  void finish(const Reduction& kernels, const Call& call, Dtype dtype, const Shape& layout, const Pair* partials,
              Workspace& workspace) const {
    const auto planned = plan_finish(layout, partials);
    const std::string name = Variant{dtype, lanes_for(dtype, true), {}}.name(kernels.finish);
    driver_.launch(name, planned.blocks, kReduceThreads, workspace.stream, &call, &planned.plan);
  }

  mutable Driver driver_;
};

}  // namespace

const Backend* make_backend(const std::string& driver_library, int device, Compiler compile) {
  return new Gpu(driver_library, device, std::move(compile));
}

}  // namespace safe_ops::cuda
