// Runs a grid. Each thread goes as far ahead as barriers and shuffles allow, so a missing one changes the result.
#include <algorithm>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>

#include "kernel.h"

namespace standin {
namespace {

constexpr unsigned kWarp = 32;

// The last `count` of the numbers below `end`, in the order that the controls ask for.
std::vector<unsigned> in_order(unsigned end, unsigned count) {
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), end - count);
  if (standin_controls.order == 1) std::ranges::reverse(numbers);
  if (standin_controls.order > 1) std::ranges::shuffle(numbers, std::minstd_rand(standin_controls.order));
  return numbers;
}

// Whether the threads wait for `what`. If one does, all must, and at the same instruction.
bool all_wait(std::span<Thread> threads, Waits what) {
  const auto first = std::ranges::find(threads, what, &Thread::waits);
  if (first == threads.end()) return false;
  if (std::ranges::any_of(threads,
                          [&](const Thread& each) { return each.waits != what || each.next != first->next; })) {
    throw std::runtime_error("a barrier or a shuffle that only some threads reach");
  }
  for (Thread& thread : threads) thread.waits = Waits::No;
  return true;
}

}  // namespace

std::vector<uint8_t> Kernel::parameters(void** arguments) const {
  std::vector<uint8_t> bytes(parameters_.back().end);
  for (const Region& each : parameters_) std::memcpy(&bytes[each.begin], *arguments++, each.end - each.begin);
  return bytes;
}

void Kernel::run_thread(Thread& thread) const {
  int64_t instructions = 0, doubles = 0;
  for (; thread.waits == Waits::No; ++instructions) {
    const Instruction& instruction = code_[thread.next++];
    if (thread.get<bool>(instruction.guard) != instruction.runs_if) continue;
    doubles += instruction.is_double;
    instruction.action(instruction, thread);
  }
  standin_controls.instructions += instructions;
  standin_controls.double_instructions += doubles;
}

void Kernel::run_warp(Thread* warp, const std::vector<unsigned>& lanes) const {
  for (;;) {
    for (const unsigned lane : lanes) run_thread(warp[lane]);
    if (!all_wait({warp, kWarp}, Waits::ForShuffle)) return;
    const int* operands = code_[warp->next - 1].operands;
    uint32_t sent[kWarp];
    for (const unsigned lane : lanes) sent[lane] = warp[lane].get<uint32_t>(operands[1]);
    for (const unsigned lane : lanes)
      warp[lane].set(operands[0], sent[(lane ^ warp[lane].get<uint32_t>(operands[2])) % kWarp]);
  }
}

void Kernel::run(unsigned blocks, unsigned threads, void** arguments, const std::vector<Region>* regions) const {
  Block block{parameters(arguments), std::vector<uint8_t>(shared_bytes_), regions, {}};
  const size_t slots = constants_.size() + registers_;
  static std::vector<uint64_t> memory;  // a register starts with whatever the last kernel left there
  memory.resize(std::max(memory.size(), slots * threads));
  for (unsigned t = 0; t < threads; ++t) std::ranges::copy(constants_, &memory[t * slots]);

  const auto lanes = in_order(kWarp, kWarp), warps = in_order(threads / kWarp, threads / kWarp);
  const int64_t limit = standin_controls.most_blocks;
  std::vector<Thread> all(threads);
  for (const unsigned index : in_order(blocks, limit ? std::min<int64_t>(limit, blocks) : blocks)) {
    std::ranges::fill(block.shared, 0xff);  // NaN
    for (unsigned t = 0; t < threads; ++t) {
      all[t] = {&memory[t * slots], &block, 0, Waits::No};
      all[t].set(kThreadIndex, t), all[t].set(kBlockIndex, index), all[t].set(kBlockSize, threads);
    }
    do {
      for (const unsigned warp : warps) run_warp(&all[warp * kWarp], lanes);
    } while (all_wait(all, Waits::ForBarrier));
  }
}

}  // namespace standin
