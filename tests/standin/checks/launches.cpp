// Properties of the launches: how many there are, that their order does not matter, and how far they reach.
#include <sys/mman.h>

#include <stdexcept>

#include "harness.h"

namespace {

// One training step of BatchNorm + ReLU.
struct Step {
  Tensor input, upstream, y, dx, constants, sums;
  int64_t forward_launches, backward_launches;

  Step(Harness& h, const Shape& shape, const Values& x, const Values& dy)
      : input(h.tensor(x)),
        upstream(h.tensor(dy)),
        y(h.output(shape)),
        dx(h.output(shape)),
        constants(h.real, kConstantRows * shape.channels),
        sums(kFloat64, 2 * shape.channels + 1) {
    const Stage stage = {input.data(), constants.data(), {Act::Relu}};
    Norm norm;
    norm.constants = constants.data();
    const int64_t before = standin_controls.launches;
    h.backend.normalize(h.call_for(shape, stage, y.data()), norm, h.scratch);
    forward_launches = standin_controls.launches - before;
    Backward call;
    call.dtype = h.format.dtype, call.shape = shape, call.stage = stage, call.training = true;
    call.dy = upstream.data(), call.dx = dx.data(), call.sums = sums.doubles();
    h.backend.backward(call, h.scratch);
    backward_launches = standin_controls.launches - before - forward_launches;
  }
};

// Zeros that take no memory until they are written.
struct Sparse {
  size_t size;
  uint8_t* data;

  explicit Sparse(size_t size) : size(size) {
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    data = static_cast<uint8_t*>(memory);
    standin_allow(data, size);
  }
  Sparse(const Sparse&) = delete;
  ~Sparse() {
    standin_forbid(data);
    munmap(data, size);
  }
};

// The blocks that do not run leave their partial sums at zero.
struct SparseScratch final : Workspace {
  void* allocate(size_t bytes) override { return blocks.emplace_back(std::make_unique<Sparse>(bytes))->data; }
  std::vector<std::unique_ptr<Sparse>> blocks;
};

// A tensor that is zero but for its last element.
void check_far_end(Harness& h, const Shape& shape) {
  h.begin(shape);
  const int64_t last = shape.numel() - 1, channels = shape.channels, bytes = h.format.bytes;
  const Sparse x(shape.numel() * bytes), y(x.size), mask(mask_bytes(shape.numel()));
  const Tensor value(h.format, Values{3});
  const auto last_of = [&](const Sparse& tensor) {
    const Tensor copy(h.format, int64_t(1));
    std::memcpy(copy.data(), tensor.data + last * bytes, bytes);
    return copy[0];
  };
  std::memcpy(x.data + last * bytes, value.data(), bytes);
  Tensor constants(h.real, Values(kConstantRows * channels, 0));
  constants.set(kScale * channels + channels - 1, 2);
  SparseScratch scratch;

  Forward forward = h.call_for(shape, {x.data, constants.data(), {Act::Relu}}, y.data);
  forward.mask = mask.data;
  h.backend.forward(forward, scratch);
  h.near("y", last, last_of(y), 6, 0);
  h.require(mask.data[last / 8] == 1 << last % 8, "mask bit", last);

  const Tensor sums(kFloat64, 2 * channels + 1);
  Backward call;
  call.dtype = h.format.dtype, call.shape = shape, call.stage = forward.stages[0], call.mask = mask.data;
  call.dy = y.data, call.sums = sums.doubles();
  const Sparse dx(x.size);
  call.dx = dx.data;
  h.backend.backward(call, scratch);
  h.near("sum", last, sums[channels - 1], 6, 0);
  h.near("dot", last, sums[2 * channels - 1], 18, 0);
  h.near("dx", last, last_of(dx), 12, 0);
}

}  // namespace

// Neither the order of the threads nor the alignment of a tensor changes a bit.
void check_determinism(Harness& h) {
  for (const Shape& shape : kShapes) {
    h.begin(shape);
    const Values x = h.normal(h.format, shape.numel()), dy = h.normal(h.format, shape.numel());
    standin_controls.order = 0;
    h.is_aligned = false;
    const Step first(h, shape, x, dy);
    for (const int order : {1, 2, 3}) {
      standin_controls.order = order;
      h.is_aligned = order != 2;
      const Step again(h, shape, x, dy);
      h.require(again.constants == first.constants && again.y == first.y, "bits of forward", order);
      h.require(again.sums == first.sums && again.dx == first.dx, "bits of backward", order);
    }
  }
}

void check_launches(Harness& h) {
  const std::pair<Shape, int> cases[] = {{{8, 16, 49}, 2}, {{32, 64, 1}, 2}, {{2, 2, 20000}, 3}, {{9000, 8, 1}, 3}};
  for (const auto& [shape, launches] : cases) {
    h.begin(shape);
    const Values x = h.normal(h.format, shape.numel());
    const Step step(h, shape, x, x);
    h.require(step.forward_launches == launches, "launches in forward", step.forward_launches);
    h.require(step.backward_launches == launches, "launches in backward", step.backward_launches);
  }
  std::string message;
  try {
    h.backend.forward(h.call_for({1, 1, int64_t(1) << 50}, {}, nullptr), h.scratch);
  } catch (const std::runtime_error& error) {
    message = error.what();
  }
  h.require(message.find("could not launch the CUDA kernel 'safe_ops_Forward") != message.npos, "launch error");
}

// More than 2^32 elements, of which only the last blocks are run. Each shape has a whole number of groups in
// the element-wise kernels, or few threads in one, so the last element falls to one of those blocks.
void check_huge(Harness& h) {
  standin_controls.most_blocks = 4;
  check_far_end(h, {(int64_t(1) << 32) / 3 + 1001, 3, 1});
  check_far_end(h, {1, 2, (int64_t(1) << 31) + 1001});
  // And the most that 32-bit indices are used for.
  check_far_end(h, {int64_t(1) << 28, 4, 1});
  check_far_end(h, {1, 2, int64_t(1) << 29});
}
