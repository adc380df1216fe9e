// Backend::program. The instructions are part of the kernel's name, so they compile to straight code. See ProgramPlan.
#pragma once

#include "reduce.h"

#ifdef SAFE_OPS_CODE

namespace safe_ops::cuda {

constexpr uint8_t kCode[] = {SAFE_OPS_CODE};  // the number of dimensions, and then the instructions
constexpr int kDims = kCode[0], kLength = (sizeof kCode - 1) / sizeof(Instruction);

constexpr Instruction instruction(int i) {
  const uint8_t* bytes = kCode + 1 + i * sizeof(Instruction);
  return {Op(bytes[0]), Type(bytes[1]), bytes[2], bool(bytes[3]), {bytes[4], bytes[5], bytes[6]}};
}

// The first instruction of that kind from `i` on, or else the end.
constexpr int next(Op op, int i) {
  return i == kLength || instruction(i).op == op ? i : next(op, i + 1);
}

using Values = Array<float, kProgramLanes>;

// One thread's elements of a row.
struct Place {
  Index row, column;
  int count;
  Array<Index, Program::kMostDims> digits;

  SAFE_OPS_INLINE Place(const ProgramPlan& plan, Index own_row) : row(own_row) {
#pragma unroll
    for (int d = 0; d < kDims; ++d) {
      const Division parts = d + 1 < kDims ? divide(own_row, plan.sizes[d]) : Division{0, own_row};
      own_row = parts.quotient, digits[d] = parts.remainder;
    }
  }

  SAFE_OPS_INLINE void go_to(const Program& call, Index pack) {
    column = pack * kProgramLanes;
    count = kGeneral ? int(min(Index(call.columns) - column, Index(kProgramLanes))) : kProgramLanes;
  }

  SAFE_OPS_INLINE Index in(const Program::Operand& operand) const {
    Index at = column * Index(operand.step);
#pragma unroll
    for (int d = 0; d < kDims; ++d) at += digits[d] * Index(operand.strides[d]);
    return at;
  }
};

template <Type type>
struct Stored : Float32 {};
template <>
struct Stored<Type::BFloat16> : BFloat16 {};
template <>
struct Stored<Type::Half> : Float16 {};

template <Type type>
SAFE_OPS_INLINE float load_one(const void* data, Index at) {
  if constexpr (type == Type::Bit) return static_cast<const uint8_t*>(data)[at >> 3] >> (at & 7) & 1;
  if constexpr (type == Type::Bool) return static_cast<const uint8_t*>(data)[at];
  return Stored<type>::widen(static_cast<const typename Stored<type>::Bits*>(data)[at]);
}

template <Type type, bool varies>
SAFE_OPS_INLINE Values load_values(const void* data, Index at, Index step, int count) {
  Values values;
  if constexpr (kGeneral || !varies) {
#pragma unroll
    for (int i = 0; i < kProgramLanes; ++i)
      values[i] = !varies || i < count ? load_one<type>(data, at + varies * i * step) : 0;
  } else if constexpr (type == Type::Bit) {
    const uint32_t byte = static_cast<const uint8_t*>(data)[at >> 3];
#pragma unroll
    for (int i = 0; i < kProgramLanes; ++i) values[i] = byte >> i & 1 ? 1.f : 0.f;
  } else if constexpr (type == Type::Bool) {
    const auto words = load_aligned<Array<uint32_t, 2>>(static_cast<const uint8_t*>(data) + at);
#pragma unroll
    for (int i = 0; i < kProgramLanes; ++i) values[i] = words[i / 4] >> 8 * (i % 4) & 0xff ? 1.f : 0.f;
  } else {
    using Element = typename Stored<type>::Bits;
    Array<Array<uint32_t, 4>, sizeof(Element) / 2> packs;
#pragma unroll
    for (int p = 0; p < sizeof(Element) / 2; ++p)
      packs[p] = load_aligned<Array<uint32_t, 4>>(static_cast<const Element*>(data) + at + 4 * p);
    values = Stored<type>::template unpack<kProgramLanes>(bit_cast<Array<uint32_t, 2 * sizeof(Element)>>(packs));
  }
  return values;
}

template <Type type, bool is_whole>
SAFE_OPS_INLINE void store_values(void* data, Index at, int count, const Values& values) {
  if constexpr (type == Type::Bit || type == Type::Bool) {
    Array<uint32_t, 2> bytes = {};
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kProgramLanes; ++i) {
      const uint32_t bit = i < count && values[i] != 0;
      bits |= bit << i, bytes[i / 4] |= bit << 8 * (i % 4);
      if (type == Type::Bool && !is_whole && i < count) static_cast<uint8_t*>(data)[at + i] = bit;
    }
    if (type == Type::Bool && is_whole) store_aligned(static_cast<uint8_t*>(data) + at, bytes);
    if (type == Type::Bit) static_cast<uint8_t*>(data)[at >> 3] = bits;
  } else {
    using Element = typename Stored<type>::Bits;
    const auto words = Stored<type>::template pack<Array<uint32_t, 2 * sizeof(Element)>>(values);
    if constexpr (is_whole) {
      const auto packs = bit_cast<Array<Array<uint32_t, 4>, sizeof(Element) / 2>>(words);
#pragma unroll
      for (int p = 0; p < sizeof(Element) / 2; ++p) store_aligned(static_cast<Element*>(data) + at + 4 * p, packs[p]);
    } else {
      const auto elements = bit_cast<Array<Element, kProgramLanes>>(words);
#pragma unroll
      for (int i = 0; i < kProgramLanes; ++i) {
        if (i < count) static_cast<Element*>(data)[at + i] = elements[i];
      }
    }
  }
}

// Each sum over a row takes a pass of its own, which reads the row again from the cache. The compiler leaves out the
// instructions that a pass does not need.
struct Fused {
  using Call = Program;
  using Plan = ProgramPlan;
  static constexpr int kThreads = kReduceThreads;
  static constexpr bool kInTeams = next(Op::RowSum, 0) < kLength || next(Op::ColumnSum, 0) < kLength;

  SAFE_OPS_INLINE static void run(const Program& call, const ProgramPlan& plan) {
    Array<Values, kLength> values;
    if constexpr (kInTeams) {
      const Index first = divide_by_team(thread_in_grid(), plan.team) * plan.team_rows;
#pragma unroll 1
      for (Index row = first; row < first + plan.team_rows; ++row) pass<next(Op::RowSum, 0)>(call, plan, row, values);
    } else {
      const auto [row, pack] = divide(thread_in_grid(), plan.packs);
      if (row >= Index(call.rows)) return;
      Place place(plan, row);
      place.go_to(call, pack);
      execute<0, kLength>(call, plan, place, values);
    }
  }

 private:
  struct Total {
    float sum;
    SAFE_OPS_INLINE void merge(const Total& other) { sum += other.sum; }
  };

  // The whole block must call this.
  template <int end>
  SAFE_OPS_INLINE static void pass(const Program& call, const ProgramPlan& plan, Index row,
                                   Array<Values, kLength>& values) {
    Place place(plan, row);
    Total own = {0};
    const Index packs = row < Index(call.rows) ? plan.packs.divisor : 0;
#pragma unroll 1
    for (Index pack = rank_in_team(plan.team); pack < packs; pack += plan.team) {
      place.go_to(call, pack);
      execute<0, end>(call, plan, place, values);
      if constexpr (end < kLength) {
        constexpr int summed = instruction(end).inputs[0];
#pragma unroll
        for (int i = 0; i < kProgramLanes; ++i) own.sum += i < place.count ? values[summed][i] : 0;
      }
    }
    if constexpr (end < kLength) {
      __shared__ float totals[kReduceThreads];
      const int leader = threadIdx.x - rank_in_team(plan.team);
      own = team_total(own, plan.team);
      if (threadIdx.x == leader) totals[leader] = own.sum;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kProgramLanes; ++i) values[end][i] = totals[leader];
      __syncthreads();  // before the next sum is written
      pass<next(Op::RowSum, end + 1)>(call, plan, row, values);
    }
  }

  template <int index, int end>
  SAFE_OPS_INLINE static void execute(const Program& call, const ProgramPlan& plan, const Place& place,
                                      Array<Values, kLength>& values) {
    if constexpr (index < end) {
      constexpr Instruction step = instruction(index);
      constexpr int a = step.inputs[0], b = step.inputs[1], c = step.inputs[2], slot = step.slot;
      Values& out = values[index];
      if constexpr (step.op == Op::Load) {
        const Program::Operand& from = call.operands[slot];
        out = load_values<step.type, step.varies>(from.data, place.in(from), from.step, place.count);
      } else if constexpr (step.op == Op::Store) {
        const Program::Operand& to = call.operands[slot];
        const int count = step.varies ? place.count : place.column == 0;
        store_values<step.type, step.varies && !kGeneral>(to.data, place.in(to), count, values[a]);
      } else if constexpr (step.op == Op::ColumnSum) {
        const auto [part, rank] = divide(place.row, plan.part_rows);
        const Index at = part * Index(call.columns) + place.column;
        out = {};
        if (rank) out = load_values<Type::Float, true>(call.operands[slot].data, at, 1, place.count);
#pragma unroll
        for (int i = 0; i < kProgramLanes; ++i) out[i] += values[a][i];
        store_values<Type::Float, !kGeneral>(call.operands[slot].data, at, place.count, out);
      } else if constexpr (step.op != Op::RowSum) {
#pragma unroll
        for (int i = 0; i < kProgramLanes; ++i) {
          if constexpr (step.op == Op::Number) {
            out[i] = call.numbers[slot];
          } else {
            out[i] = math::compute<Float32, step.op, Act(slot)>(values[a][i], values[b][i], values[c][i]);
            out[i] = Stored<step.type>::round(out[i]);
          }
        }
      }
      execute<index + 1, end>(call, plan, place, values);
    }
  }
};

}  // namespace safe_ops::cuda

#endif
