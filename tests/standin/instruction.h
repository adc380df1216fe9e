// One PTX instruction, decoded, and the thread that runs it.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace standin {

// Memory that a kernel may touch.
struct Region {
  uint64_t begin = 0, end = 0;
  bool holds(uint64_t address, size_t bytes) const { return begin <= address && address + bytes <= end; }
};

// What the threads of a block share.
struct Block {
  std::vector<uint8_t> parameters, shared;
  const std::vector<Region>* regions = nullptr;  // null: any address will do
  Region last_used;
};

enum class Waits { No, ForShuffle, ForBarrier, ForGood };

struct Thread {
  uint64_t* slots;  // constants, and then registers; a value lies in the low bits
  Block* block;
  int next;
  Waits waits;

  template <class T>
  T get(int slot) const {
    T value;
    std::memcpy(&value, slots + slot, sizeof value);
    return value;
  }

  template <class T>
  void set(int slot, T value) {
    if constexpr (std::is_integral_v<T>) {
      slots[slot] = uint64_t(value);
    } else {
      std::memcpy(slots + slot, &value, sizeof value);
    }
  }
};

struct Instruction;
using Action = void (*)(const Instruction&, Thread&);

struct Instruction {
  Action action;
  int guard;  // the slot of its predicate
  bool runs_if = true;
  bool is_double = false;  // it computes in float64
  int count = 0;           // of operands
  int operands[6];         // slots, in the order written, with the braces of a vector left out
  int64_t offset = 0;      // of its address
};

// `shape` tells a `mov` that packs ('<') from one that unpacks ('>'). Throws for an opcode that it does not know.
Action action_for(const std::string& opcode, char shape);

}  // namespace standin
