// Backend::backward.
#include "harness.h"

namespace {

enum class Mode { Training, Eval, Distributed };

// The activation's input and mask as the forward pass had them, since the gradient is that of the pass as it
// ran.
struct Pass {
  Values x, dy, g;
  Tensor input, residual, upstream;
  Mask mask;
  Backward call;

  Pass(Harness& h, const Shape& shape, const Activation& act, const void* constants)
      : x(h.normal(h.format, shape.numel(), 0.5, 2)),
        dy(h.normal(h.format, shape.numel(), 0.25)),
        input(h.tensor(x)),
        residual(h.tensor(h.normal(h.format, shape.numel()))),
        upstream(h.tensor(dy)),
        mask(shape.numel()) {
    const Tensor v = h.output(shape);
    Forward forward = h.call_for(shape, {input.data(), constants, {}}, v.data());
    if (h.coin()) forward.residual = residual.data();
    h.backend.forward(forward, h.scratch);
    for (int64_t i = 0; i < shape.numel(); ++i) {
      g.push_back(reference::gradient(act, v[i], dy[i]));
      if (!reference::passes(act, v[i])) mask.data()[i / 8] ^= 1 << i % 8;
    }
    call.dtype = h.format.dtype, call.shape = shape, call.dy = upstream.data();
    call.stage = {input.data(), constants, act};
    if (has_mask(act.kind) && h.coin()) {
      call.mask = mask.data();
    } else {
      call.residual = forward.residual;
    }
  }

  void drop_input_if_unused() {
    const bool known = call.mask || call.stage.act.kind == Act::None;
    if (known && !call.dweight && !call.training) call.stage.x = nullptr;
  }

  // Checks g as the back end gives it, and keeps that: what follows from g is then held to Real's accuracy.
  void check_gate(Harness& h, const Tensor& actual) {
    for (int64_t i = 0; i < actual.size; ++i) {
      h.near("g", i, actual[i], g[i], h.arithmetic(4 * std::fabs(dy[i])) + h.rounding(g[i]));
      g[i] = actual[i];
    }
  }
};

void check_stage(Harness& h, const Shape& shape, const Activation& act, Mode mode) {
  h.begin(shape, act);
  const int64_t channels = shape.channels;
  const Values k = h.normal(h.real, kConstantRows * channels);
  const auto constant = [&](int row, int64_t c) { return k[row * channels + c]; };
  const Tensor constants(h.real, k, h.offset());
  Pass pass(h, shape, act, constants.data());
  Backward& call = pass.call;

  const Tensor gated = h.output(shape), dx = h.output(shape), dresidual = h.output(shape);
  Backward gate = call;
  gate.dresidual = gated.data();
  h.backend.backward(gate, h.scratch);
  pass.check_gate(h, gated);

  const Values& g = pass.g;
  const auto centred = [&](int64_t i, int64_t c) { return pass.x[i] - constant(kMean, c); };
  const auto total = [&](auto term) { return reference::sum_by_channel(shape, term); };
  Values sum = total([&](int64_t i, int64_t) { return g[i]; });
  Values dot = total([&](int64_t i, int64_t c) { return g[i] * centred(i, c); });
  const Values sum_size = total([&](int64_t i, int64_t) { return std::fabs(g[i]); });
  const Values dot_size = total([&](int64_t i, int64_t c) { return std::fabs(g[i] * centred(i, c)); });
  double count = double(shape.per_channel());

  const Tensor dweight(h.real, channels), dbias(h.real, channels), sums(kFloat64, 2 * channels + 1);
  call.training = mode != Mode::Eval;
  if (h.coin()) call.dweight = dweight.data();
  if (h.coin()) call.dbias = dbias.data();
  if (h.coin()) call.dresidual = dresidual.data();
  if (mode == Mode::Distributed) {
    call.sums = sums.doubles();
  } else if (h.generator() % 4) {
    call.dx = dx.data();
  }
  pass.drop_input_if_unused();
  h.backend.backward(call, h.scratch);

  h.require(!call.dresidual || dresidual == gated, "dresidual");
  for (int64_t c = 0; c < channels; ++c) {
    const double invstd = constant(kInvStd, c);
    const double sum_error = h.arithmetic(sum_size[c]), dot_error = h.arithmetic(dot_size[c]);
    if (call.dbias) h.near("dbias", c, dbias[c], sum[c], sum_error);
    if (call.dweight) h.near("dweight", c, dweight[c], dot[c] * invstd, dot_error * std::fabs(invstd));
    if (call.sums) h.near("sum", c, sums[c], sum[c], sum_error);
    if (call.sums) h.near("dot", c, sums[channels + c], dot[c], dot_error);
  }

  if (mode == Mode::Distributed) {
    h.near("count", 0, sums[2 * channels], count, 0);
    // Another process's share, so that the call cannot pass by using its own sums.
    for (int64_t c = 0; c < channels; ++c) sums.doubles()[c] = sum[c] += 1, sums.doubles()[channels + c] = dot[c] -= 2;
    sums.doubles()[2 * channels] = count += 3;
    call.dweight = call.dbias = call.dresidual = nullptr;
    call.totals = call.sums, call.sums = nullptr, call.dx = dx.data();
    h.backend.backward(call, h.scratch);
  }

  for (int64_t i = 0; call.dx && i < shape.numel(); ++i) {
    const int64_t c = reference::channel_of(shape, i);
    const double lever = centred(i, c) * constant(kInvStd, c) * constant(kInvStd, c);
    const double through = call.training ? (sum[c] + lever * dot[c]) / count : 0;
    const double expected = (g[i] - through) * constant(kScale, c);
    const double size = std::fabs(g[i]) + (sum_size[c] + 1 + std::fabs(lever) * (dot_size[c] + 2)) / count;
    h.near("dx", i, dx[i], expected, h.arithmetic(size * std::fabs(constant(kScale, c))) + h.rounding(expected));
  }
}

}  // namespace

void check_backward(Harness& h) {
  int turn = 0;
  for (const Shape& shape : kShapes) {
    for (const Mode mode : {Mode::Training, Mode::Training, Mode::Training, Mode::Eval, Mode::Distributed}) {
      check_stage(h, shape, kActivations[turn++ % std::size(kActivations)], mode);
    }
  }
}

void check_flat_backward(Harness& h) {
  for (const Activation& act : kActivations) {
    for (int64_t n : {1, 2, 3, 4, 5, 7, 8, 9, 24, 15, 17, 31, 33, 1023, 1025, 2049, 4096, 4101}) {
      const Shape shape = {1, 1, n};
      h.begin(shape, act);
      Pass pass(h, shape, act, nullptr);
      const Tensor dx = h.output(shape);
      pass.call.dx = dx.data();
      pass.drop_input_if_unused();
      h.backend.backward(pass.call, h.scratch);
      pass.check_gate(h, dx);
    }
  }
}
