// An interpreter for one kernel in PTX.
#pragma once

#include <unordered_map>

#include "controls.h"
#include "instruction.h"

namespace standin {

class Kernel {
 public:
  // Both throw std::runtime_error, which tells what a GPU would have faulted on.
  explicit Kernel(const std::string& ptx);
  void run(unsigned blocks, unsigned threads, void** arguments, const std::vector<Region>* regions) const;

  // The arguments of a launch, as they lie in the kernel's parameter space.
  std::vector<uint8_t> parameters(void** arguments) const;

 private:
  enum Slot { kThreadIndex, kBlockIndex, kBlockSize, kTrue, kFirstConstant };

  void declare(const std::string& statement);
  void decode(std::string statement);
  int slot_of(const std::string& name);
  void run_warp(Thread* warp, const std::vector<unsigned>& lanes) const;
  void run_thread(Thread& thread) const;

  std::vector<Instruction> code_;
  std::vector<uint64_t> constants_ = {0, 0, 0, 1};
  int registers_ = 0;
  std::unordered_map<std::string, int> slots_ = {
      {"%tid.x", kThreadIndex}, {"%ctaid.x", kBlockIndex}, {"%ntid.x", kBlockSize}};
  std::vector<Region> parameters_;
  size_t shared_bytes_ = 0;
};

}  // namespace standin
